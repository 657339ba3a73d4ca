"""A module for each stage, and the recipe that runs them in order."""
