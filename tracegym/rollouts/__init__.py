"""Runs an agent on a benchmark's task, keeps it within its bounds, and scores the episode."""
