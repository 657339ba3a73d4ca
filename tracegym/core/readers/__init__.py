"""Reads the YAML files and tables that users write, however they saved them."""
