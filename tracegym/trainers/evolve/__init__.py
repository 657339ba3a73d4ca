"""Searches for a better system prompt."""
