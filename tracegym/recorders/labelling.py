"""Puts labels on a store's trajectories, inside a transaction that the caller holds."""

import sqlite3
from collections.abc import Mapping
from typing import NamedTuple

from tracegym.core.answers import matches, normal
from tracegym.core.errors import warn
from tracegym.core.trajectory import Trajectory
from tracegym.recorders.labels import Label, agrees
from tracegym.recorders.rows import Rows


class Verdict(NamedTuple):
    """What a person says of a run. None is for what they leave unsaid."""

    outcome: float | None
    answer: str | None


def apply(connection: sqlite3.Connection, verdicts: Mapping[str, Verdict]) -> int:
    """Label each trajectory, by whole id. Returns how many had another score or expected answer before."""
    corrected, at_odds, in_prose = 0, [], []
    for id, (outcome, answer) in verdicts.items():
        rows = Rows(connection, id)
        run, earlier = rows.head(), rows.label()
        before = earlier.score(run) if earlier else run.score
        if outcome is None and answer == "":  # only removes the expected answer
            if before is None:
                continue
            outcome = before.outcome
        label = Label.given(outcome, answer, earlier)
        rows.write_label(label)
        after = label.score(run)
        corrected += before not in (None, after)
        if answer is None and before and after.answer and run.status == "done":
            if before.solved == agrees(run, after.answer) != after.solved:
                at_odds.append(id)
        elif outcome is None and answer and not after.solved and _is_prose_with(run, answer):
            in_prose.append(id)
    if at_odds:
        warn(
            f"The new score of {_some(at_odds)} disagrees with the expected answer, which is kept. "
            "If that was wrong too, give the right one."
        )
    if in_prose:
        warn(
            f"The answer of {_some(in_prose)} mentions the label, but is not the label alone, so it "
            "scores 0. To count it as right, give a score as well."
        )
    return corrected


def choices_without(run: Trajectory, answer: str) -> list[str]:
    """The task's choices, if it has some and the answer is none of them."""
    choices = (run.task and run.task.choices) or []
    structured = answer.lstrip().startswith(("{", "["))
    return [] if structured or any(matches(answer, choice) for choice in choices) else choices


def _is_prose_with(run: Trajectory, answer: str) -> bool:
    said = normal(run.answer or "")
    words = f" {' '.join(word.strip(',.:;!*') for word in said.split())} "
    return not said.startswith(("{", "[")) and f" {normal(answer)} " in words


def _some(ids: list[str]) -> str:
    return f"the run {ids[0]!r}" + (f" (and of {len(ids) - 1:,} more)" if len(ids) > 1 else "")
