"""Compares an agent's answer, which may be structured output, with a label.

An answer gives one choice at most, so hedging gains nothing.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

#: More distinct labels than this are free answers, not choices.
MOST_CHOICES = 30

#: The keys that lead to a value inside an object.
FieldPath = tuple[str, ...]

_ANSWER_NAMES = ("answer", "final answer", "label", "verdict", "classification")
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_MARKS = "\"'`* "
# Not NFKC, which would also make 2² equal to 22.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


def normal(text: str) -> str:
    """The text without what people vary: letter case and width, spacing, outer quotes, a full stop."""
    spaced = " ".join(unicodedata.normalize("NFC", text).translate(_FULL_WIDTH).casefold().split())
    return spaced.strip(_MARKS).removesuffix(".").strip(_MARKS) or spaced


def label_key(label: str) -> str:
    """Equal for two spellings of one label."""
    return _key(_parsed(label))


def choices_among(labels: Iterable[str]) -> list[str] | None:
    """The distinct labels as first spelt, if they are few and come twice each on average."""
    spelt, count = dict[str, str](), 0
    for label in labels:
        spelt.setdefault(label_key(label), label)
        count += 1
    return sorted(spelt.values()) if 2 <= len(spelt) <= min(MOST_CHOICES, count // 2) else None


def chosen(answer: str | None, choices: Iterable[str], field: FieldPath = ()) -> str | None:
    """The one choice that the answer gives. `field` is where an object is known to hold it."""
    given, (plain, structured) = _parsed(answer or ""), _index(tuple(choices))
    if found := [choice for choice, wanted in structured if _agrees(given, wanted)]:
        return found[0] if len(found) == 1 else None
    if isinstance(given, dict):
        said = {_key(value) for value in _deciding(given, field)}
    elif _key(given) in plain or not isinstance(given, str):
        said = {_key(given)}
    else:
        said = _stated(given, plain)
    found = [plain[each] for each in said if each in plain]
    return found[0] if len(found) == 1 else None


def matches(answer: str | None, label: str, choices: Iterable[str] = (), field: FieldPath = ()) -> bool:
    """Whether the answer gives the label and none of the other choices.

    A label that is a JSON object names the fields that count.
    """
    if isinstance(wanted := _parsed(label), dict | list):
        return _agrees(_parsed(answer or ""), wanted)
    rivals = tuple(choices)
    found = chosen(answer, rivals if label in rivals else (label, *rivals), field)
    return found is not None and label_key(found) == label_key(label)


def answer_field(pairs: Iterable[tuple[str | None, str]]) -> FieldPath:
    """Of (answer, label) pairs, the field that holds the label more often than any other, if one does.

    A field that is named as an answer comes first: a constant "confidence": "high" can outscore it.
    """
    hits = Counter[FieldPath]()
    for answer, label in pairs:
        if isinstance(given := _parsed(answer or ""), dict):
            hits.update(path for path, value in _fields(given) if _key(value) == label_key(label))
    named = Counter({path: count for path, count in hits.items() if _names_an_answer(path[-1])})
    best = (named or hits).most_common(2)
    return best[0][0] if best and (len(best) == 1 or best[0][1] > best[1][1]) else ()


@lru_cache(maxsize=8)
def _index(choices: tuple[str, ...]) -> tuple[dict[str, str], list[tuple[str, Any]]]:
    """The plain choices by their keys, and the structured ones with their values."""
    values = {label_key(choice): (choice, _parsed(choice)) for choice in reversed(choices)}
    plain = {key: choice for key, (choice, value) in values.items() if not isinstance(value, dict | list)}
    return plain, [pair for key, pair in values.items() if key not in plain]


def _deciding(given: dict[str, Any], field: FieldPath) -> list[Any]:
    """The known field; else those named as an answer is; else all."""
    fields = dict(_fields(given))
    if field in fields:
        return [fields[field]]
    named = [value for path, value in fields.items() if _names_an_answer(path[-1])]
    return named or list(fields.values())


def _stated(text: str, choices: dict[str, str]) -> set[str]:
    """What lines such as "Verdict: benign" say, unless the text names another choice too."""
    lines = (line.partition(":") for line in text.splitlines())
    said = {label_key(normal(value)) for name, _, value in lines if _names_an_answer(name)}
    whole = normal(text)
    rivals = (each for each in choices if each not in said and each in whole)
    if len(said) != 1 or any(re.search(rf"(?<!\w){re.escape(each)}(?!\w)", whole) for each in rivals):
        return set()
    return said


def _names_an_answer(name: str) -> bool:
    return normal(name.replace("_", " ")) in _ANSWER_NAMES


def _parsed(text: str) -> Any:
    if fenced := _FENCED.fullmatch(text.strip()):
        text = fenced[1]
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    # An id such as 12e345 is not a number, and neither is one with more digits than a float holds.
    return text if isinstance(value, float) and not re.fullmatch(r"-?[\d.]{1,16}", text.strip()) else value


def _key(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return normal(value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False))


def _fields(given: dict[str, Any]) -> Iterator[tuple[FieldPath, Any]]:
    """A list is left whole: it could hold every guess."""
    pending: list[tuple[FieldPath, Any]] = [((), given)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += [((*path, key), each) for key, each in value.items()]
        else:
            yield path, value


def _agrees(given: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return (
            isinstance(given, dict)
            and bool(wanted or not given)
            and all(key in given and _agrees(given[key], value) for key, value in wanted.items())
        )
    if isinstance(wanted, list):
        return isinstance(given, list) and len(given) == len(wanted) and all(map(_agrees, given, wanted))
    return not isinstance(given, dict | list) and _key(given) == _key(wanted)
