"""Runs networks: loading them, attention over prefix trees, the sampler, and vLLM."""
