"""What users run: the public functions and the command line over them."""
