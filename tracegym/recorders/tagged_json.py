"""Tagged JSON: strict JSON in valid UTF-8 that still gives back infinities and lone surrogates exactly.

What JSON cannot say is written as {"$tracegym": [kind, value]}, and so is a user's own object with that key.
"""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from pydantic import BaseModel

from tracegym.core.errors import warn
from tracegym.core.noun import Noun

_TAG = "$tracegym"
_SURROGATE = re.compile("[\ud800-\udfff]")
_DEPTH = 100


@dataclasses.dataclass(frozen=True)
class Shared:
    """Stands for a value that is kept elsewhere, under its digest."""

    digest: str


@cache
def _defaults(kind: type[Noun]) -> dict[str, Any]:
    return {name: field.default for name, field in kind.model_fields.items()}


def fields(noun: Noun) -> dict[str, Any]:
    """The fields that differ from their defaults. Unlike `model_dump`, it copies and converts nothing."""
    usual = _defaults(type(noun))
    return {
        name: value
        for name, value in vars(noun).items()
        if type(value) is not type(usual[name]) or value != usual[name]
    }


def plain(value: Any, what: str) -> Any:
    """The nearest JSON value, with a warning if that is not the value itself. Iterators are not consumed."""
    strange: set[str] = set()

    def visit(item: Any, parents: tuple[int, ...]) -> Any:
        if item is None or isinstance(item, str | float) or (isinstance(item, int) and abs(item) < 1e300):
            return item
        if id(item) in parents or len(parents) > _DEPTH:
            strange.add("endless or very deep nesting")
            return "..."
        parents = (*parents, id(item))
        if not isinstance(item, list | dict):
            strange.add(type(item).__name__)
        if isinstance(item, BaseModel):
            item = dict(item)
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            item = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
        if isinstance(item, Mapping):
            strange.update(f"{type(key).__name__} keys" for key in item if not isinstance(key, str))
            return {_text(key): visit(each, parents) for key, each in item.items()}
        if isinstance(item, list | tuple | set | frozenset):
            return [visit(each, parents) for each in item]
        return _text(item)

    result = visit(value, ())
    if strange:
        warn(f"{what} is not JSON ({', '.join(sorted(strange))}), so its nearest JSON form was recorded.")
    return result


def _text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else str(value)
    except Exception:  # noqa: BLE001 - the user's __str__; `plain` names the type in its warning
        return f"<{type(value).__name__}>"


def _tagged(value: Any) -> Any:
    if isinstance(value, str) and _SURROGATE.search(value):
        return {_TAG: ["text", value.encode("unicode_escape").decode()]}
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: ["float", str(float(value))]}
    if isinstance(value, Shared):
        return {_TAG: ["shared", value.digest]}
    if isinstance(value, list | tuple):
        return [_tagged(each) for each in value]
    if isinstance(value, dict):
        if any(key == _TAG or _SURROGATE.search(str(key)) for key in value):
            return {_TAG: ["pairs", [_tagged(pair) for pair in value.items()]]}
        return {key: _tagged(each) for key, each in value.items()}
    return value


def dumps(value: Any) -> str:
    """One line of JSON. Raises TypeError or ValueError for a value that needed `plain` first."""
    references = 0

    def reference(item: Any) -> Any:
        nonlocal references
        if not isinstance(item, Shared):
            raise TypeError(f"{type(item).__name__} is not JSON")
        references += 1
        return _tagged(item)

    try:
        text = json.dumps(
            value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=reference
        )
        text.encode()
        if text.count(_TAG) == references:
            return text
    except ValueError:  # an infinity or a surrogate: rare, so only these pay for a walk in Python
        pass
    return json.dumps(_tagged(value), ensure_ascii=False, separators=(",", ":"))


def loads(text: str, fetch: Callable[[str], Any] | None = None) -> Any:
    """The value that `dumps` was given. `fetch` finds a shared value from its digest."""

    def untagged(item: dict[str, Any]) -> Any:
        match item.get(_TAG):
            case None:
                return item
            case ["text", str(escaped)]:
                return escaped.encode().decode("unicode_escape")
            case ["float", str(name)]:
                return float(name)
            case ["pairs", list(pairs)]:
                return dict(pairs)
            case ["shared", str(digest)] if fetch:
                return fetch(digest)
        raise ValueError(f"a {_TAG} value is of no known kind")

    return json.loads(text, object_hook=untagged)
