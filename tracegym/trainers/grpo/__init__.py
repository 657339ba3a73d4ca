"""GRPO: try each task several times through the real agent, and move toward the better attempts."""
