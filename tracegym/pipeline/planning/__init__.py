"""Estimates the memory that a recipe needs. Others import `plan.plan` and the nouns of `report`."""
