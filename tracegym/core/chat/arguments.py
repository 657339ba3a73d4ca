"""Reads a call's arguments: strict JSON, or bare values that only the tool's schema can type."""

import json
import math
from typing import Any

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_DEPTH = 64
#: Qwen3.5's template writes these as Python does.
_PYTHON = {"True": "true", "False": "false", "None": "null"}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


class _Shallow(json.JSONDecoder):
    """Refuses deep nesting here, where it only makes a call malformed. Later it would stop the run."""

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        value, end = super().raw_decode(s, idx)
        level = [value]
        for _ in range(_MAX_DEPTH):
            nested = (each.values() if isinstance(each, dict) else _list(each) for each in level)
            if not (level := [inner for each in nested for inner in each]):
                return value, end
        raise ValueError(f"nested more than {_MAX_DEPTH} deep")


#: Python's default also accepts NaN and Infinity, which a framework could not send back as JSON.
STRICT = _Shallow(parse_float=_finite, parse_constant=_finite)


def json_object(text: str) -> dict[str, Any] | None:
    """None unless the text is a JSON object. No text at all is how some servers write no arguments."""
    try:
        value = STRICT.decode(text.strip() or "{}")
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def typed(text: str, schema: Any) -> Any:
    """The value that `text` spells, if the schema allows it; otherwise the text, for the tool to judge."""
    try:
        value = STRICT.decode(_PYTHON.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):
        return text
    allowed, kind = types_of(schema), _TYPES[type(value)]
    if not allowed or kind in allowed or (kind == "integer" and "number" in allowed):
        return value
    if kind == "number" and "integer" in allowed and value.is_integer():
        return int(value)
    if kind == "null" and ("string" not in allowed or schema.get("default", "") is None):
        return None
    return text


def types_of(schema: Any) -> set[str]:
    """The JSON types that a schema names; empty when it allows anything."""
    if not isinstance(schema, dict):
        return set()
    if declared := schema.get("type"):
        return set(map(str, declared if isinstance(declared, list) else [declared]))
    values = [schema["const"]] if "const" in schema else _list(schema.get("enum"))
    choices = [each for key in ("anyOf", "oneOf", "allOf") for each in _list(schema.get(key))]
    return {_TYPES[type(value)] for value in values}.union(*map(types_of, choices))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
