"""Reads a variable of the framework's function that is calling a model.

AutoGen and Strands give a model only the schemas of an agent's tools, and the guard has to see the
objects. If a framework's code changes, nothing is found here, and those tools are blocked.
"""

import inspect
from typing import Any


def variable_of_caller(package: str, function: str, name: str) -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__", "").startswith(package):
            return frame.f_locals.get(name)
        frame = frame.f_back
    return None
