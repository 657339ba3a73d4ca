"""Runs a network over a prefix tree of tokens. The sampler and the trainers share it."""
