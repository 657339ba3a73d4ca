"""What users run: the command line, the gateway, the viewer, the report, and `record`, `load` and `run`.

These are thin over the layers below. Only `tracegym` itself imports from here.
"""
