"""What recording is the same for in every framework: runs, their episodes and their model calls."""
