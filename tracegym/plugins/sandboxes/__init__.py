"""The built-in sandboxes: `virtual` in memory, and `bubblewrap` and `docker` for real programs."""
