"""`run`: one file takes a model through the stages, and measures it after each."""
