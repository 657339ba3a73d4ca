"""`plan`: the memory that a recipe needs, from its model's config alone."""
