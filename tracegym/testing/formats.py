"""The checks of a trace format."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tracegym.core.errors import InputError, describe
from tracegym.core.formats import Piece, ReadsTraces, Record, WritesTraces
from tracegym.core.readers.text import decode, read_bytes
from tracegym.core.trajectory import Trajectory
from tracegym.testing.report import Failed, Skipped, shown
from tracegym.testing.samples import awkward_episodes, usual_episodes
from tracegym.testing.subject import Subject

_NOT_TRACES: list[Record] = [{}, {"name": "Ada", "age": 36}, {"id": None, "type": [], "data": {"a": 1}}]
_USUAL_KEYS = ("messages", "conversations", "steps", "type", "role", "message", "input", "attributes", "id")
_WRONG: tuple[Any, ...] = (None, 7, "text", [], [7], {})
_MAX_SAMPLE_BYTES = 8 << 20
#: Words by which a `lose` may name each part.
_NAMES = {
    "system prompt": ("system",),
    "user message": ("user", "prompt"),
    "reply": ("repl", "answer", "step", "run"),
    "tool call": ("call", "step", "run"),
    "tool result": ("result", "call", "step", "run"),
}


@dataclass(frozen=True)
class Format:
    plugin: Any
    sample: list[Record]

    def reader(self) -> ReadsTraces:
        if not isinstance(self.plugin, ReadsTraces):
            raise Skipped("It only writes.")
        return self.plugin

    def written(self, run: Trajectory, lost: list[str]) -> list[Record]:
        """As they come back from a file."""
        if not isinstance(self.plugin, WritesTraces):
            raise Skipped("It only reads.")
        records, remedy = list(self.plugin.write(run, lost.append)), "Yield dicts that json.dumps can write."
        if not all(isinstance(each, dict) for each in records):
            raise Failed(f"`write` gave {shown(records)}.", remedy)
        try:
            return list(json.loads(json.dumps(records, allow_nan=False)))
        except (TypeError, ValueError) as error:
            raise Failed(f"A record is not JSON: {error}.", remedy) from None

    def own_records(self) -> list[list[Record]]:
        """Those of the sample file, and of each made-up run."""
        self.reader()
        runs = usual_episodes().values() if isinstance(self.plugin, WritesTraces) else ()
        if not (files := list(filter(None, [self.sample, *(self.written(run, []) for run in runs)]))):
            raise Skipped("It writes no record to try it on. Give a file in this format as --sample.")
        return files

    def read(self, records: list[Record], lost: list[str]) -> list[Trajectory]:
        runs, joined = list[Trajectory](), dict[str, list[Record]]()
        for record in records:
            for each in self.reader().read(copy.deepcopy(record), lost.append):
                if isinstance(each, Piece):
                    earlier = joined.pop(each.after or each.key, [])
                    joined[each.key] = [*earlier, each.data]
                else:
                    runs.append(each)
        runs += [run for pieces in joined.values() for run in self.plugin.join(pieces, lost.append)]
        if not all(isinstance(run, Trajectory) for run in runs):
            raise Failed(f"`read` gave {shown(runs)}.", "Yield tracegym.Trajectory objects.")
        return runs


def prepare(subject: Subject) -> Format:
    if not isinstance(plugin := subject.instance(), ReadsTraces | WritesTraces):
        raise Failed("It neither reads nor writes.", "Define `detect` and `read`, or `write`, or all three.")
    return Format(plugin, _sample(subject.settings.sample) if subject.settings.sample else [])


def _sample(path: str) -> list[Record]:
    remedy = "Give a small JSON or JSONL file of objects."
    text = decode(path, read_bytes(path, _MAX_SAMPLE_BYTES, remedy), "UTF-8 JSON").text
    try:
        try:
            found = json.loads(text)
        except ValueError:
            found = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise InputError(f"The sample {path} cannot be read ({error}). {remedy}") from error
    records = found if isinstance(found, list) else [found]
    if not records or not all(isinstance(each, dict) for each in records):
        raise InputError(f"The sample {path} does not hold records. {remedy}")
    return records


def every_run_is_written_as_json(format: Format) -> str:
    runs = usual_episodes() | awkward_episodes()
    for what, run in runs.items():
        if not format.written(run, lost := list[str]()) and not lost and run.steps:
            raise Failed(f"For {what} it wrote nothing, in silence.", "Call `lose` for what is left out.")
    return f"{len(runs)} episodes."


def other_records_are_not_claimed(format: Format) -> None:
    reader, remedy = format.reader(), "Let `detect` look for this format's own keys, and check their types."
    for record in _NOT_TRACES:
        if reader.detect(copy.deepcopy(record)):
            raise Failed(f"`detect` accepts {record}.", remedy)
    for record in ({key: value} for key in _USUAL_KEYS for value in _WRONG):
        try:
            reader.detect(copy.deepcopy(record))
        except Exception as error:  # the plugin's code
            raise Failed(f"On {record}, `detect` raised {describe(error)}", remedy) from error


def its_own_records_are_detected_and_read(format: Format) -> None:
    for records in format.own_records():
        if not any(map(format.reader().detect, copy.deepcopy(records))):
            raise Failed(f"`detect` refuses {shown(records[0])}.", "Accept every record of the format.")
        if not any(run.steps for run in format.read(records, [])):
            raise Failed(f"No model call is read from {shown(records[0])}.", "Make a Step of each reply.")


def a_round_trip_loses_nothing_in_silence(format: Format) -> None:
    format.reader()
    for what, run in usual_episodes().items():
        lost: list[str] = []
        back = {each for read in format.read(format.written(run, lost), lost) for each in _said(read)}
        for part, text in _said(run):
            if (part, text) not in back and not any(word in each for each in lost for word in _NAMES[part]):
                raise Failed(
                    f"In {what}, the {part} {shown(text)} did not come back.",
                    f"Keep it, or count it with lose('{part}s').",
                )


def _said(run: Trajectory) -> Iterator[tuple[str, str]]:
    parts = {"system": "system prompt", "user": "user message", "assistant": "reply", "tool": "tool result"}
    for message in (each for step in run.steps for each in (*step.messages, step.output)):
        yield from [(parts[message.role], message.content.strip())] if message.content else []
        yield from (("tool call", call.name + "".join(call.arguments.split())) for call in message.tool_calls)


def a_bad_record_raises_value_error(format: Format) -> str:
    """Each field of a good record in turn is taken out, or given a value of another type."""
    record, tried = format.own_records()[0][0], 0
    for key in record:
        rest = {other: value for other, value in record.items() if other != key}
        for bad in (rest, *(rest | {key: value} for value in _WRONG)):
            try:
                if format.reader().detect(copy.deepcopy(bad)):
                    tried += 1
                    format.read([bad], [])
            except ValueError:
                continue
            except Exception as error:  # the plugin's code
                change = f"as {bad[key]!r}" if key in bad else "left out"
                raise Failed(
                    f"With {key!r} {change}, it raised {describe(error)}",
                    "Check the record, as a pydantic model does, and raise ValueError with the cause.",
                ) from error
    return f"{tried} damaged records."


CHECKS = [
    every_run_is_written_as_json,
    other_records_are_not_claimed,
    its_own_records_are_detected_and_read,
    a_round_trip_loses_nothing_in_silence,
    a_bad_record_raises_value_error,
]
