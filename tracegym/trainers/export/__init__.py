"""Writes a checkpoint for transformers, vLLM, llama.cpp and Ollama.

Others call `hf.save`, `adapter.write_adapter` and `gguf.write_gguf`. `card`, `folder` and `templates` need
no torch.
"""
