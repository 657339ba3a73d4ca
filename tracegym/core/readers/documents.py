"""Reads a YAML file as people really type it, and names the file, line and field of each fault.

A scalar stays text until a model's field says what it is. So the answer `007` keeps its zeros, the user
`no` is not False, and `1e-3` is a number where a number is wanted.
"""

import difflib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from tracegym.core.errors import InputError, warn
from tracegym.core.readers.text import decode, read_bytes

MAX_BYTES = 8 << 20
MAX_DEPTH = 50
#: Counted with aliases written out, since a few lines of them can stand for billions.
MAX_VALUES = 500_000
_MOST_FAULTS = 10
#: The keys and positions that lead to a value.
Place = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)
#: Without leading zeros, which a number would lose.
_NUMBER = r"[-+]?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?"
_TAG = "tag:yaml.org,2002:"
_NULL, _MERGE = _TAG + "null", _TAG + "merge"
_QUOTE = "Put quotes around a value that has `: ` or ` #` in it, or begins with one of {[*&!@%`."


class Plain(str):
    """A scalar that had no quotes."""


@dataclass
class Document:
    """`value` is made of dicts, lists, text and None."""

    name: str
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)

    def fault(self, place: Sequence[str | int], problem: str) -> InputError:
        """An error that names the file, the line and the field."""
        spelt = "".join(f"[{each + 1}]" if isinstance(each, int) else f".{each}" for each in place)
        where = f"{self.name}, line {self._line(place)}" + (f", {spelt.lstrip('.')}" if place else "")
        return InputError(f"{where}: {problem}")

    def __contains__(self, place: Sequence[str | int]) -> bool:
        return tuple(place) in self.lines

    def parse(self, model: type[M], at: Place = ()) -> M:
        """The value at a place, as a pydantic model. A key with nothing after it counts as left out."""
        if not isinstance(value := self._at(at), dict):
            raise self.fault(
                at, f"write lines of `key: value`. The keys are {', '.join(model.model_fields)}."
            )
        try:
            return model.model_validate(_tidied(value, model, at))
        except _RepeatedKeyError as error:
            first, second = error.args
            raise self.fault(second, f"it is also given on line {self._line(first)}. Keep one.") from None
        except ValidationError as error:
            faults = (self._explain(model, at, *each) for each in islice(_faults(error), _MOST_FAULTS))
            raise InputError("\n".join(dict.fromkeys(faults))) from None

    def _line(self, place: Sequence[str | int]) -> int:
        """The line of the place, or of the nearest one around it."""
        known = next((tuple(place[:end]) for end in range(len(place), 0, -1) if place[:end] in self), ())
        return self.lines.get(known, 1)

    def _explain(self, model: type[BaseModel], at: Place, loc: Place, fault: Any) -> str:
        place, value = at, self._at(at)
        for key in loc:  # pydantic's places also name the members of unions
            keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
            alike = [each for each in keys if plain_key(each) == plain_key(key)]
            if alike:
                found = key if key in alike else alike[0]
                place, value = (*place, found), value[found]
        if fault["type"] == "missing":
            if place[len(at) :] and value is None:
                return str(self.fault(place, "it has no value. Put quotes around `null`, or a leading `#`."))
            return str(self.fault((*place, loc[-1]), "it is missing."))
        if fault["type"] == "extra_forbidden":
            return str(self.fault(place, _unknown_key(str(loc[-1]), model, loc[:-1])))
        problem = re.sub(r"^(Input|String|List|Dictionary|Tuple|Value) should", "it should", fault["msg"])
        problem = re.sub(r", unable to .*| after validation", "", problem.removeprefix("Value error, "))
        problem = re.sub(r"a valid dictionary( or instance of \w+)?", "lines of `key: value`", problem)
        if fault["type"] == "string_type":
            problem = "it should be text. Put quotes around a value that has `: `, `{` or `[` in it"
        given = fault["input"]
        shown = f", not {given[:60]!r}" if isinstance(given, str) and problem.startswith("it should") else ""
        return str(self.fault(place, problem.rstrip(".") + shown + "."))

    def _at(self, place: Place) -> Any:
        value = self.value
        for key in place:
            value = value[key]
        return value


def read_yaml(path: str | os.PathLike[str]) -> Document:
    """One YAML (or JSON) document, in UTF-8, UTF-16 or Windows-1252."""
    name = os.fspath(path)
    text, guessed = decode(name, read_bytes(path, MAX_BYTES, "Split it."))
    if guessed:
        warn(f"{name} is not UTF-8, and was read as Windows-1252. If that is wrong, save it as UTF-8.")
    return parse_yaml(name, text)


def parse_yaml(name: str, text: str) -> Document:
    """PyYAML composes the nodes. Its constructor is not used: it forgets lines, and makes `no` False."""
    text = _unpasted(text)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _screen(name, text, yaml.parse(text, loader))
        roots = [root for root in yaml.compose_all(text, loader) if root.tag != _NULL]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(name, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise InputError(f"{name}, line {line}: it has a control character. Remove it.") from None
    if not roots:
        raise InputError(f"{name} is empty.")
    if len(roots) > 1:
        raise InputError(f"{name}, line {roots[1].start_mark.line + 1}: a second document begins. Keep one.")
    document = Document(name, lines={(): roots[0].start_mark.line + 1})
    document.value = _value(document, roots[0], ())
    return document


def typed(value: Any) -> Any:
    """For a field that takes anything: plain scalars that look like numbers or booleans become them."""
    if isinstance(value, dict):
        return {key: typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [typed(each) for each in value]
    if not isinstance(value, Plain):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if len(value) < 100 and re.fullmatch(_NUMBER, value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return str(value)


def plain_key(key: str | int) -> str | int:
    """`Max-Turns` and `max turns` mean `max_turns`."""
    return re.sub(r"[-\s]+", "_", key.strip().lower()) if isinstance(key, str) else key


def _unpasted(text: str) -> str:
    """Without what pasting adds, which no YAML library takes. Lines keep their numbers."""
    text = re.sub(r"(?m)^```[a-zA-Z]*[ \t]*$", "", text)
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[-:])\xa0", lambda found: " " * len(found[0]), text)
    if re.match(r'\s*[\[{]\s*["{]', text):  # JSON escapes an emoji as two halves
        halves = r"(?i)\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}"
        text = re.sub(halves, lambda pair: pair[0] if pair[0] == "\\\\" else json.loads(f'"{pair[0]}"'), text)
    return text


def _screen(name: str, text: str, events: Iterator[yaml.Event]) -> None:
    """Refuses what would be too much to compose, and text that YAML would misread in silence."""
    depth = 0
    for count, event in enumerate(events):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        problem = ""
        if depth > MAX_DEPTH:
            problem = f"it is nested more than {MAX_DEPTH} deep."
        elif count > 3 * MAX_VALUES:
            problem = f"it passes {MAX_VALUES:,} values. Split it."
        elif (tag := getattr(event, "tag", None)) and not re.fullmatch(_TAG + "[a-z]{3,5}", tag):
            problem = f"the tag {tag.replace(_TAG, '!!')[:60]} means nothing here. {_QUOTE}"
        elif isinstance(event, yaml.ScalarEvent) and not event.style and event.end_mark:
            after = text[event.end_mark.index : event.end_mark.index + 3]
            if " " in event.value and re.fullmatch(" #[0-9]", after):  # as in "Look at ticket #42"
                problem = f"all after {event.value[-40:]!r} would be a comment. {_QUOTE}"
        if problem:
            raise InputError(
                f"{name}, line {event.start_mark.line + 1 if event.start_mark else 1}: {problem}"
            )


def _syntax_error(name: str, text: str, error: yaml.MarkedYAMLError) -> InputError:
    mark = error.problem_mark or error.context_mark
    lines = text.rstrip("\n").split("\n")
    at = min(mark.line if mark else 0, len(lines) - 1)
    remedy = f"Check the indentation. {_QUOTE}"
    if re.match(r" *\t", lines[at]):
        remedy = "Indent with spaces, not tabs."
    elif "escape" in (error.problem or "") or "hex" in (error.problem or ""):
        remedy = "Put single quotes around a value that has a backslash in it."
    began = error.context_mark
    since = f" in what began on line {began.line + 1}" if began and began.line < at else ""
    return InputError(f"{name}, line {at + 1}: {error.problem}{since}: {lines[at].strip()[:60]!r}. {remedy}")


def _value(document: Document, node: yaml.Node, place: Place) -> Any:
    if len(document.lines) > MAX_VALUES or len(place) > MAX_DEPTH:
        raise document.fault(place[:3], f"it passes {MAX_VALUES:,} values or a depth of {MAX_DEPTH}.")
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else None if node.tag == _NULL else Plain(node.value)
    if isinstance(node, yaml.SequenceNode):
        document.lines |= {(*place, at): each.start_mark.line + 1 for at, each in enumerate(node.value)}
        return [_value(document, each, (*place, at)) for at, each in enumerate(node.value)]
    found: dict[str, Any] = {}
    inherited: dict[str, Any] = {}
    for key, each in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise document.fault(place, "a key is not text. Put quotes around a value that begins with `{`.")
        inner, first = (*place, key.value), document.lines.get((*place, key.value))
        document.lines[inner] = key.start_mark.line + 1
        if key.value in found:
            raise document.fault(inner, f"it is also given on line {first}. Keep one.")
        value = _value(document, each, inner)
        if key.tag != _MERGE:
            found[key.value] = value
            continue
        for merged in value if isinstance(value, list) else [value]:
            if not isinstance(merged, dict):
                raise document.fault(inner, "only lines of `key: value` can be merged.")
            inherited = merged | inherited
    return inherited | found


class _RepeatedKeyError(Exception):
    """Holds the places of two spellings of one field."""


def _tidied(value: Any, annotation: Any, place: Place) -> Any:
    """The value with its models' keys in one spelling, and without those that have nothing after them."""
    if isinstance(value, list):
        return [_tidied(each, annotation, (*place, at)) for at, each in enumerate(value)]
    if not isinstance(value, dict) or len(models := _models(annotation)) != 1:
        return value
    fields = models[0].model_fields
    is_the_model = models[0] in get_args(annotation) and _is_union(annotation)
    if _is_mapping(annotation) and not (is_the_model and fields.keys() & map(plain_key, value)):
        return {key: _tidied(each, models[0], (*place, key)) for key, each in value.items()}
    found, spelt = {}, dict[str, str]()
    for key, each in value.items():
        if (name := str(plain_key(key))) not in fields:
            found[key] = each
        elif spelt.setdefault(name, key) != key:
            raise _RepeatedKeyError((*place, spelt[name]), (*place, key))
        elif each is not None:
            found[name] = _tidied(each, fields[name].annotation, (*place, key))
    return found


def _models(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for each in get_args(annotation) for model in _models(each)]


def _is_mapping(annotation: Any) -> bool:
    return any(getattr(each, "__origin__", None) is dict for each in (annotation, *get_args(annotation)))


def _is_union(annotation: Any) -> bool:
    return getattr(annotation, "__origin__", None) is not dict


def _faults(error: ValidationError, before: Place = ()) -> Iterator[tuple[Place, Any]]:
    """`Settings` turns its own faults into an InputError, which pydantic then wraps. This unwraps them."""
    for each in error.errors():
        inner = each.get("ctx", {}).get("error")
        if isinstance(inner, InputError) and isinstance(inner.__context__, ValidationError):
            yield from _faults(inner.__context__, (*before, *each["loc"]))
        else:
            yield (*before, *each["loc"]), each


def _unknown_key(key: str, model: type[BaseModel], loc: Place) -> str:
    """Suggests the key that this word describes, a like key of the section, or a section that has it."""
    section = model
    for each in loc:
        if each in section.model_fields:
            section = next(iter(_models(section.model_fields[str(each)].annotation)), section)
    for name, outer in model.model_fields.items():
        for kind in _models(outer.annotation):
            for meant, each_field in kind.model_fields.items():
                if (each_field.description or "").startswith(f"The {plain_key(key)}:"):
                    return f"there is no such key. Write it as {meant}, under {name}."
    if close := difflib.get_close_matches(str(plain_key(key)), section.model_fields, n=1):
        return f"there is no such key. Did you mean {close[0]}?"
    homes = [
        f"under {name}"
        for name, each in model.model_fields.items()
        if any(plain_key(key) in inner.model_fields for inner in _models(each.annotation))
    ]
    if homes := homes + ["at the top, with no indent"] * (plain_key(key) in model.model_fields):
        return f"there is no such key here. It belongs {' or '.join(homes)}."
    return f"there is no such key. Choose from {', '.join(section.model_fields)}."
