"""Label sheets: what their rows say, and which trajectories they say it of."""

import os
import re
import sqlite3
from collections.abc import Callable
from typing import NamedTuple

from tracegym.core.errors import InputError
from tracegym.core.noun import Noun
from tracegym.core.readers.tables import Columns, Row, read_table
from tracegym.core.verifiers import label_key
from tracegym.recorders.sqlite import labelling
from tracegym.recorders.sqlite.labelling import Verdict
from tracegym.recorders.sqlite.listing import Names, same_look, tidy
from tracegym.recorders.sqlite.rows import Rows

_COLUMNS = Columns(
    needed=[("task", "id"), ("score", "answer")],
    aliases={"taskid": "task", "trajectory": "id", "trajectoryid": "id"},
)
# A spreadsheet writes TRUE and FALSE in its user's language.
_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), 1.0),
    **dict.fromkeys(("false", "no", "n", "falsch", "faux", "falso", "onwaar"), 0.0),
}


class Labelled(Noun):
    """What a label sheet did."""

    #: Rows that give a label, known or not.
    rows: int
    #: Trajectories that got one.
    labelled: int
    #: Those of them that had another score or expected answer before.
    corrected: int
    #: Rows that name a run but give neither score nor answer.
    blank: int
    #: Ids that name nothing in the store, in the sheet's order.
    unknown: list[str]


class Entry(NamedTuple):
    row: Row
    verdict: Verdict


def read_sheet(path: str | os.PathLike[str], sheet: str | None) -> tuple[list[Entry], int]:
    """The rows that give a label, and how many give none."""
    rows, entries = read_table(path, _COLUMNS, sheet=sheet), []
    for row in rows:
        verdict = Verdict(_outcome(row), row.text("answer") or None)
        if verdict == (None, None):
            continue
        if not row.text("id") and not row.text("task"):
            given = "score" if row.text("score") else "answer"
            raise row.refusal(given, "has no task or id beside it. Fill that in, or remove the row")
        entries.append(Entry(row, verdict))
    if not entries:
        raise InputError(f"{path} has no score or answer below its header. Fill some in, and save it.")
    return entries, len(rows) - len(entries)


def _outcome(row: Row) -> float | None:
    if not (text := row.text("score").casefold().removeprefix("'")):
        return None
    if text in _WORDS:
        return _WORDS[text]
    number = re.fullmatch(r"([+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d+)?)\s*(%?)", text)
    if not number:
        raise row.refusal("score", "is not a number. Give 0 to 1, a percentage, yes or no, or leave it empty")
    # Rounded, so that 57% is 0.57 to the last bit.
    outcome = round(float(number[1].replace(",", ".")) / (100 if number[2] else 1), 15)
    if not 0 <= outcome <= 1:
        raise row.refusal("score", "is outside 0 to 1. Write it as 0.85 or 85%, or remove the row")
    return abs(outcome)


def apply_sheet(connection: sqlite3.Connection, entries: list[Entry], blank: int) -> Labelled:
    names, unknown = Names(connection, rollouts=False), dict[str, None]()
    # A row for one run is an exception to the row for its task, wherever the two stand.
    of_tasks, of_runs = dict[str, list[Entry]](), dict[str, list[Entry]]()
    for entry in entries:
        name, ids = _resolve(names, entry.row)
        if not ids:
            unknown[name] = None
        for id in ids:
            task = _check(Rows(connection, id), entry)
            said = (of_tasks if task is not None and tidy(task) == tidy(name) else of_runs).setdefault(id, [])
            _add(said, entry)
    verdicts = {}
    for id in of_tasks | of_runs:
        task_says, run_says = _together(of_tasks.get(id, [])), _together(of_runs.get(id, []))
        verdicts[id] = (
            Verdict(run_says.outcome, run_says.answer or task_says.answer) if id in of_runs else task_says
        )
    corrected = labelling.apply(connection, verdicts, whole=True)
    return Labelled(
        rows=len(entries), labelled=len(verdicts), corrected=corrected, blank=blank, unknown=[*unknown]
    )


def _resolve(names: Names, row: Row) -> tuple[str, list[str]]:
    """The row's id, and the trajectories that it names. One that a spreadsheet has altered is refused."""
    find: Callable[[str], list[str]]
    if not row.text("id"):
        column, among, find = "task", ["task"], names.of_task
    elif row.text("task"):
        column, among, find = "id", ["id"], names.of_trajectory
    else:
        column, among, find = "id", ["id", "task"], names.of_either
    name = row.text(column)
    try:
        ids = find(name)
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None
    if ids and not row.cells[column].numeric:
        return name, ids
    remedy = "Format the column as text, and enter the ids again as the store has them"
    if others := names.like(name, among):
        if not ids and len(same := [other for other in others if tidy(other) == tidy(name)]) == 1:
            return name, find(same[0])
        cause = " A spreadsheet drops leading zeros from numbers." * others[0].startswith("0")
        state = "is a number, and could also be" if ids else "is not in the store, which has"
        raise row.refusal(column, f"{state} {others[0]!r}.{cause} {remedy}")
    if not ids and re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", name):
        raise row.refusal(column, f"is a long id that a spreadsheet has rounded. {remedy}")
    return name, ids


def _check(rows: Rows, entry: Entry) -> str | None:
    """Refuses a row that does not fit the run. Returns the id of the run's task."""
    run, row = rows.head(), entry.row
    task = run.task.id if run.task else None
    # `traces list` prints a dash for no task.
    if row.text("id") and row.text("task") and not same_look(row.text("task"), task or "-"):
        raise row.refusal(
            "task", f"is not that of the run {run.id!r}, which is {task!r}. Correct or clear it"
        )
    if entry.verdict.answer and (choices := labelling.choices_without(run, entry.verdict.answer)):
        raise row.refusal("answer", f"is not among the task's choices. Give one of {', '.join(choices)}")
    return task


def _add(said: list[Entry], entry: Entry) -> None:
    """Keeps the first row that gives a score and the first that gives an answer. Others must agree."""
    outcome, answer = entry.verdict
    for row, other in said:
        differs = {
            "score": None not in (outcome, other.outcome) and outcome != other.outcome,
            "answer": answer and other.answer and label_key(answer) != label_key(other.answer),
        }
        for column in filter(differs.get, differs):
            raise entry.row.refusal(
                column,
                f"conflicts with {row.text(column)[:80]!r} for the same run ({row.where}). Keep one row",
            )
    if _together([*said, entry]) != _together(said):
        said.append(entry)


def _together(said: list[Entry]) -> Verdict:
    return Verdict(
        next((each.outcome for _, each in said if each.outcome is not None), None),
        next((each.answer for _, each in said if each.answer is not None), None),
    )
