"""Reads a task file of any format into records, and checks their fields."""

import ast
import difflib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tracegym.core.errors import InputError, warn
from tracegym.core.noun import Noun
from tracegym.core.readers.documents import Document, Place, read_yaml, typed
from tracegym.core.readers.tables import MAX_BYTES, Columns, Row, read_table
from tracegym.core.readers.text import decode, read_bytes
from tracegym.core.trajectory import SPLITS
from tracegym.core.verifiers import label_key, normal

_ALIASES = {
    "id": "taskid",
    "prompt": "question query",
    "answer": "flag label target gold expected expectedanswer correctanswer",
    "choices": "options",
    "files": "file attachments attachment",
    "family": "category",
    "difficulty": "tier level",
}
_COLUMNS = Columns(
    needed=[["prompt"], ["answer", "answers"]],
    optional=["id", "choices", "files", "split", "group", "family", "difficulty", "expert"],
    aliases={alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()},
)
_FIELDS = ("prompt", "answer", "answers", *_COLUMNS.optional)
_TABLES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_TIERS = {"easy": 1, "medium": 2, "hard": 3}
_QUOTE = "Put quotes around a value that has `: ` in it, or begins with `{` or `[`."


class Heading(Noun):
    """What a YAML or JSON file says of all its tasks."""

    tasks: list[Any]
    system_prompt: str | None = None
    sandbox: str | None = None
    split: str | None = None
    #: For the file's readers.
    name: str | None = None
    description: str | None = None


@dataclass(frozen=True)
class Record:
    """Values are text, or from YAML also lists and dicts. An empty one is left out."""

    values: dict[str, Any]
    #: Makes an error from a field and its problem.
    fault: Callable[[str, str], InputError]
    #: As "line 3" or "row 3".
    place: str


def read_records(path: str) -> tuple[Heading, Record, list[Record]]:
    """The heading, a record that places its faults, and a record for each task."""
    if not _is_document(path):
        headings: dict[str, str] = {}
        columns = _Noting(_COLUMNS.needed, _COLUMNS.optional, _COLUMNS.aliases, headings)
        rows = read_table(path, columns)
        _review({name: where for name, where in headings.items() if not _COLUMNS.named(name)})
        return Heading(tasks=[]), Record({}, partial(_fault, path), ""), list(map(_from_row, rows))
    document, at = read_yaml(path), Place()
    heading, items = Heading(tasks=[]), document.value
    if isinstance(items, dict) and not _COLUMNS.is_header(items):
        heading = document.parse(Heading)
        at = (next(key for key in items if key.strip().lower() == "tasks"),)
        items = items[at[0]]
    places = [(*at, number) for number in range(len(items))] if isinstance(items, list) else [()]
    pairs = zip(places, items if isinstance(items, list) else [items], strict=True)
    unused: dict[str, str] = {}
    records = [_from_item(document, place, item, unused) for place, item in pairs if item is not None]
    _review(unused)
    return heading, Record({}, lambda name, problem: document.fault((name,), problem), ""), records


def _is_document(path: str) -> bool:
    """By the name, or else by how it starts. JSON Lines that were saved as .json are a table."""
    if path.lower().endswith((*_TABLES, ".yaml", ".yml")):
        return not path.lower().endswith(_TABLES)
    try:
        start = decode(path, read_bytes(path, MAX_BYTES, "Split it.")).text[: 1 << 16]
    except InputError:
        return False  # it is a workbook, or the table reader says what is wrong
    return bool(re.match(r"\s*\[\s*\{", start) or re.search(r'(?m)^(- +\w+|tasks):|"tasks"\s*:', start))


@dataclass(frozen=True)
class _Noting(Columns):
    """Notes where each heading was first seen, so that a misspelt column is not dropped in silence."""

    seen: dict[str, str] = field(default_factory=dict)

    def positions(self, headings: Iterable[str], where: str) -> dict[str, int]:
        headings = list(headings)
        for heading in filter(str.strip, headings):
            self.seen.setdefault(heading, where)
        return super().positions(headings, where)


def _fault(where: str, name: str, problem: str) -> InputError:
    return InputError(f"{where}, {name}: {problem}")


def _from_row(row: Row) -> Record:
    values = {name: text for name in row.cells if (text := row.text(name))}
    place = re.findall(r"(?:row|line|item) \d+", row.where)[-1]
    return Record(values, partial(_fault, row.where), place)


def _from_item(document: Document, place: Place, item: Any, unused: dict[str, str]) -> Record:
    if not isinstance(item, dict):
        raise document.fault(place, "a task is lines of `key: value`, with `prompt` and `answer`.")
    keys: dict[str, str] = {}
    for key in item:
        if (name := _COLUMNS.named(key)) is None:
            line = document.lines.get((*place, key), document.lines[place])
            unused.setdefault(key, f"{document.name}, line {line}")
        elif keys.setdefault(name, key) != key:
            raise document.fault((*place, key), f"`{keys[name]}` already gives the {name}. Keep one.")
    values = {
        name: item[key].strip() if isinstance(item[key], str) else item[key] for name, key in keys.items()
    }
    return Record(
        {name: value for name, value in values.items() if value},
        lambda name, problem: document.fault((*place, keys.get(name, name)), problem),
        f"line {document.lines[place]}",
    )


def _review(places: dict[str, str]) -> None:
    """Takes the fields that are not used, each with where it was first seen."""
    names = list(places)
    for name in names:
        if meant := _meant(name):
            raise _fault(
                places[name], name, f"there is no such field. Did you mean {meant}? If not, rename it."
            )
    if names:
        warn(
            f"{places[names[0]]}: not used: {', '.join(names)[:200]}. The agent never sees these. "
            f"The fields are {', '.join(_FIELDS)}."
        )


def _meant(name: str) -> str | None:
    close = difflib.get_close_matches(name.strip().lower()[:40], _FIELDS, n=1, cutoff=0.8)
    return close[0] if close else None


@dataclass(frozen=True)
class Answers:
    #: Any one of these is right.
    right: list[str]
    choices: list[str] | None


def text_of(record: Record, name: str) -> str | None:
    value = record.values.get(name)
    if value is None:
        return None
    if not isinstance(value, str):
        raise record.fault(name, f"it should be text. {_QUOTE}")
    return _whole(record, name, value)


def _whole(record: Record, name: str, text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise record.fault(name, "it has half of a Unicode character. Remove it.")
    return str(text)


def items_of(record: Record, name: str, separators: str) -> list[Any]:
    """A list. In a cell it is JSON, or as pandas writes it, or split at the first separator that it has."""
    value = record.values.get(name, [])
    if isinstance(value, str) and value[0] + value[-1] in ("[]", "{}"):
        value = _literal(value)
    if isinstance(value, str):
        separator = next((each for each in separators if each in value), "\n")
        return [each.strip() for each in value.split(separator) if each.strip()]
    return value if isinstance(value, list) else [value]


def _literal(text: str) -> Any:
    for parse in (partial(json.loads, parse_int=str, parse_float=str), ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parsed if isinstance(parsed := parse(text), list | dict) else text
    return text


def texts_of(record: Record, name: str, separators: str) -> list[str]:
    items = items_of(record, name, separators)
    if not all(isinstance(each, str | int | float) for each in items):
        raise record.fault(name, f"it should be a list of texts, none of them empty or null. {_QUOTE}")
    texts = (str(each).lower() if isinstance(each, bool) else str(each).strip() for each in items)
    return [_whole(record, name, each) for each in texts if each]


def split_of(record: Record, given: str | None) -> str | None:
    if given is not None and normal(given) not in _SPLITS:
        raise record.fault("split", f"there is no split {given[:60]!r}. Choose from {', '.join(SPLITS)}.")
    return None if given is None else _SPLITS[normal(given)]


def difficulty_of(record: Record) -> int | None:
    if (text := text_of(record, "difficulty")) is None:
        return None
    with suppress(ValueError):
        number = float(_TIERS.get(normal(text)) or re.sub(",00?$", "", text))
        if number.is_integer() and 0 <= number < 1e9:
            return int(number)
    raise record.fault("difficulty", f"it should be a whole number, easy, medium or hard, not {text[:60]!r}.")


def answers_of(record: Record) -> Answers:
    if "answer" in record.values and "answers" in record.values:
        raise record.fault("answers", "the task also has `answer`. Keep one.")
    name = "answers" if "answers" in record.values else "answer"
    right = texts_of(record, name, "\n|") if name == "answers" else _one_answer(record)
    if not right or not all(map(label_key, right)):
        raise record.fault(name, "it is missing. In YAML, put quotes around `null`, or a leading `#`.")
    choices = texts_of(record, "choices", "\n|;,")
    if not choices:
        return Answers(right, None)
    spelt = {label_key(choice): choice for choice in choices}
    if len(spelt) < max(len(choices), 2):
        raise record.fault(
            "choices",
            "give two or more, which differ by more than letter case. In a cell, put | between them.",
        )
    for each in right:
        if label_key(each) not in spelt:
            raise record.fault(name, f"{each[:60]!r} is not one of the choices: {' | '.join(choices)[:200]}.")
    right = list(dict.fromkeys(spelt[label_key(each)] for each in right))
    if len(right) == len(choices):
        raise record.fault(name, "every choice is right. Add a wrong one.")
    return Answers(right, choices)


def _one_answer(record: Record) -> list[str]:
    value = record.values.get("answer")
    if isinstance(value, dict) and None in value.values():  # as YAML reads `{abc}`
        raise record.fault("answer", f"it should be text. {_QUOTE}")
    structured = isinstance(value, dict | list)
    text = json.dumps(typed(value), ensure_ascii=False) if structured else text_of(record, "answer")
    if text and re.fullmatch(r"\d[.,]\d+E\+\d\d", text):
        raise record.fault(
            "answer", f"a spreadsheet has rounded it to {text}. Format the column as text, and type it again."
        )
    if text and text[0] + text[-1] == "[]" and isinstance(items := _literal(text), list) and len(items) == 1:
        # One answer in a list, as data sets often have it. Both spellings are right.
        [item] = items
        if isinstance(item, str):
            return [_whole(record, "answer", item)] + [text] * ("choices" not in record.values)
    elif text and text[0] + text[-1] == "[]" and "," in text:
        problem = "it is a list, so a reply must be that whole list. If any item is right, use `answers`."
        warn(str(record.fault("answer", problem)))
    return [text] if text else []
