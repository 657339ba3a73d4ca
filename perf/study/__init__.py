"""Measures what each part of the example recipe is worth, and writes that section of docs/results.md."""
