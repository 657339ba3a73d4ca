"""Rebuilds whole steps from packed ones."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from tracegym.core.errors import describe
from tracegym.core.message import Message
from tracegym.core.step import Step

#: What reading data of the wrong shape can raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def unpack_step(packed: Mapping[str, Any], earlier: Mapping[int, Step]) -> Step:
    """The step, given those before it by index. Raises one of MALFORMED if it cannot be rebuilt."""
    fields = dict(packed)
    base = earlier[fields.pop("base")] if "base" in fields else None
    messages = [*base.messages, base.output] if base else []
    fields["messages"] = _join(fields["messages"], messages, lambda piece: [Message.model_validate(piece)])
    for name in ("tools", "response_format"):
        if isinstance(fields.get(name), int | float):
            fields[name] = getattr(earlier[fields[name]], name)
    if tokens := fields.get("tokens"):
        ids = base.tokens.prompt + base.tokens.completion if base and base.tokens else []
        fields["tokens"] = {**tokens, "prompt": _join(tokens["prompt"], ids, lambda piece: piece["ids"])}
    return Step.model_validate(fields)


def sources(packed: Mapping[str, Any]) -> set[int]:
    """The indexes of the steps that this one copies from."""
    names = ("base", "tools", "response_format")
    return {packed[name] for name in names if type(packed.get(name)) in (int, float)}


def _position(number: float) -> int:
    """Some programs that rewrite JSON spell 2 as 2.0."""
    if not isinstance(number, int | float) or number % 1:
        raise ValueError(f"{number!r} is not a whole number")
    return int(number)


def _join(pieces: list[Any], old: list[Any], read: Callable[[Any], list[Any]]) -> list[Any]:
    items: list[Any] = []
    for piece in pieces:
        if isinstance(piece, list):
            start, stop = map(_position, piece)
            if not 0 <= start < stop <= len(old):
                raise ValueError(f"it copies {start}:{stop} from a step that has {len(old)}")
            items += old[start:stop]
        else:
            items += read(piece)
    return items


def fault(error: Exception) -> str:
    """One of MALFORMED in a few words."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc'])) or error.title}: {first['msg']}"
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}: column {error.colno}"
    return f"{error} is missing" if isinstance(error, KeyError) else describe(error)
