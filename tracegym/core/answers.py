"""Compares an agent's answer, which may be structured output, with a label."""

import json
from collections.abc import Iterable, Iterator
from typing import Any


def normal(text: str) -> str:
    """The text without what people vary: letter case, spacing, outer quotes and a full stop."""
    return " ".join(text.casefold().split()).strip("\"'`*").removesuffix(".").strip("\"'`*")


def chosen(answer: str | None, choices: Iterable[str]) -> str | None:
    """The one choice that the answer is, or that a field of it is. An answer with two has none."""
    said = {normal(value) for value in _values(_parsed(answer or ""))} | {normal(answer or "")}
    found = {normal(choice): choice for choice in choices if normal(choice) in said}
    return found.popitem()[1] if len(found) == 1 else None


def matches(answer: str | None, label: str, choices: Iterable[str] = ()) -> bool:
    """Whether the answer gives the label and none of the other choices.

    A label that is a JSON object names the fields that count.
    """
    wanted, given = _parsed(label), _parsed(answer or "")
    if isinstance(wanted, dict | list):
        return _agrees(given, wanted)
    return (found := chosen(answer, [label, *choices])) is not None and normal(found) == normal(label)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _values(value: Any) -> Iterator[str]:
    """A list is left whole: it could hold every guess."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            pending += value.values()
        elif not isinstance(value, list):
            yield _text(value)


def _agrees(given: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return isinstance(given, dict) and all(
            key in given and _agrees(given[key], value) for key, value in wanted.items()
        )
    if isinstance(wanted, list):
        return isinstance(given, list) and len(given) == len(wanted) and all(map(_agrees, given, wanted))
    return not isinstance(given, dict | list) and normal(_text(given)) == normal(_text(wanted))
