"""Supervised fine-tuning on stored runs. Start at `train`. `selection` chooses the runs without torch."""
