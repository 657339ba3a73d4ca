"""Finds the sub-agents and model clients that an agent holds, or that its tools refer to."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

#: A longer list or dict is data. Searching it before every run would cost more than the recording.
_LONGEST = 256


def reachable(start: Any, kinds: tuple[type, ...], held_by: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """`start`, and each object of `kinds` that `held_by` leads to, directly or in a list or dict."""
    found, waiting = {id(start): start}, [start]
    while waiting:
        for value in held_by(waiting.pop()):
            for each in _contents(value):
                # Not isinstance, which would wake a lazy proxy by asking for its class.
                if issubclass(type(each), kinds) and id(each) not in found:
                    found[id(each)] = each
                    waiting.append(each)
    return list(found.values())


def attributes_of(part: Any) -> list[Any]:
    return list(getattr(part, "__dict__", {}).values())


def held_by_tool(tool: Any) -> list[Any]:
    """Its attributes, and what the functions among them refer to."""
    values = attributes_of(tool)
    return [*values, *(each for value in values for each in referred_to_by(value))]


def referred_to_by(function: Any) -> Iterator[Any]:
    """The variables that a function uses from outside itself, and the attributes of a method's object."""
    if inspect.ismethod(function):
        yield from attributes_of(function.__self__)
        function = function.__func__
    if inspect.isfunction(function):
        function = inspect.unwrap(function)
    if inspect.isfunction(function):
        yield from (function.__globals__.get(name) for name in function.__code__.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                yield cell.cell_contents


def _contents(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict) and len(value) <= _LONGEST:
        return list(value.values() if isinstance(value, dict) else value)
    return [value]
