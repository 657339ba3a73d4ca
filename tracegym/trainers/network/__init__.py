"""Prepares a network for training: its types, LoRA, its output head and its memory budget."""
