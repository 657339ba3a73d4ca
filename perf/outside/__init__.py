"""Trains on benchmarks that others wrote, and pairs with their published runs for docs/results.md."""
