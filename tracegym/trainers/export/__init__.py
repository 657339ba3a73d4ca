"""Writes a checkpoint for transformers, vLLM, llama.cpp and Ollama."""
