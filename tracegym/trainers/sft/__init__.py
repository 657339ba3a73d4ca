"""Supervised fine-tuning on stored runs."""
