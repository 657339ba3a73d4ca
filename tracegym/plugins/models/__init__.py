"""The built-in models: `hf` and `vllm` over the engine, `litellm`, `expert` and `recorded`."""
