"""Answers tool calls from the results of a recorded run."""

import json
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tracegym.core.trajectory import ToolResult


class Replay:
    """Repeats of one call get its recorded results in order, and then the last again."""

    def __init__(self, results: Iterable[ToolResult]) -> None:
        # The others hold tracegym's own refusals, which no tool ever gave.
        self._results = [each for each in results if each.source in ("live", "recorded")]
        self._given: Counter[int] = Counter()
        self._lock = threading.Lock()

    def answer(self, name: str, arguments: Any, schema: Mapping[str, Any]) -> ToolResult | None:
        wanted = canonical(arguments, schema)
        found = [
            at
            for at, each in enumerate(self._results)
            if each.name == name and canonical(parsed(each.arguments), schema) == wanted
        ]
        if not found:
            return None
        with self._lock:
            self._given[found[0]] += 1
            return self._results[found[min(self._given[found[0]], len(found)) - 1]]


def parsed(arguments: str) -> Any:
    """The value of a call's arguments, or their text if they are not JSON."""
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


def canonical(value: Any, schema: Mapping[str, Any]) -> Any:
    """Equal for arguments that differ only in key order, in 1 and 1.0, or in defaults spelt out."""
    try:
        return _canonical(value, schema, schema)
    except RecursionError:
        return object()


def _canonical(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    if isinstance(value, list | tuple):
        items = _shape(schema, root, "items").get("items")
        return [_canonical(each, items, root) for each in value]
    if not isinstance(value, Mapping):
        return ("bool", value) if isinstance(value, bool) else value  # Python has True == 1
    shape, kept = _shape(schema, root, "properties"), {}
    for key, each in value.items():
        field = shape.get("properties", {}).get(key)
        kept[key] = _canonical(each, field, root)
        optional = isinstance(field, Mapping) and key not in (shape.get("required") or ())
        # An optional field with no stated default is None: some frameworks leave that default out.
        if optional and kept[key] == _canonical(field.get("default"), field, root):
            del kept[key]
    return kept


def _shape(schema: Any, root: Mapping[str, Any], keyword: str) -> Mapping[str, Any]:
    """The one schema with `keyword` that `schema` is, refers to, or has among its alternatives."""
    if not isinstance(schema, Mapping):
        return {}
    if keyword in schema:
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        definitions = root.get("$defs") or root.get("definitions") or {}
        return _shape(definitions.get(reference.rpartition("/")[2]), root, keyword)
    options = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key) or ()]
    shapes = [shape for each in options if (shape := _shape(each, root, keyword))]
    return shapes[0] if len(shapes) == 1 else {}
