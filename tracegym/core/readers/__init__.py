"""Reads the YAML files and tables that users write, however they saved them.

`text` decodes any file, `documents` reads YAML and JSON into models, and `tables` reads named columns.
"""
