"""GRPO. Start at `train`. `health` reads the metrics without torch, for the viewer too."""
