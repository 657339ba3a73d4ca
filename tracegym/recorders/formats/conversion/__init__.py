"""What the built-in formats share.

To import, `json_values` reads a record's fields, `messages` its messages and tools, and `to_trajectory` makes
a trajectory of them. To export, `from_trajectory` turns a trajectory back into conversations.
"""
