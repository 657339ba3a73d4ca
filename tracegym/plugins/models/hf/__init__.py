"""The `hf:` backend: a Hugging Face model that runs in this process."""
