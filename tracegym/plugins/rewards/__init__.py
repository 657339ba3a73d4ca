"""The built-in rewards: `formulas` computes them from a trajectory, and `judge` asks a model."""
