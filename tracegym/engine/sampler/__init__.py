"""Samples replies from a Hugging Face network in this process, many at once."""
