"""Puts labels on a store's trajectories, inside a transaction that the caller holds."""

import sqlite3
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tracegym.core.errors import warn
from tracegym.core.trajectory import Score, Trajectory
from tracegym.core.verifiers import Matcher, label_key, matches, normal
from tracegym.recorders.sqlite import verifier
from tracegym.recorders.sqlite.labels import Label
from tracegym.recorders.sqlite.rows import Rows, from_column


class Verdict(NamedTuple):
    """What a person says of a run. None is for what they leave unsaid."""

    outcome: float | None
    answer: str | None


def apply(connection: sqlite3.Connection, verdicts: Mapping[str, Verdict], *, whole: bool = False) -> int:
    """Label each trajectory, by whole id. Returns how many had another score or expected answer before.

    `whole` is for a sheet, after which no more labels are expected.
    """
    earlier: dict[str, Score | None] = {}
    for id, (outcome, answer) in verdicts.items():
        rows = Rows(connection, id)
        before = rows.score(rows.head())
        if outcome is None and answer == "":  # only removes the expected answer
            if before is None:
                continue
            outcome = before.outcome
        rows.write_label(Label.given(outcome, answer, rows.label()))
        earlier[id] = before
    choices = {*map(label_key, verifier.matcher(connection).choices)}
    answers = {label_key(answer) for _, answer in verdicts.values() if answer}
    if verifier.is_due(connection, len(earlier)) or whole or (choices and not answers <= choices):
        learn(connection)
    corrected, at_odds, in_prose = 0, [], []
    for id, before in earlier.items():
        rows, (outcome, answer) = Rows(connection, id), verdicts[id]
        after = rows.score(run := rows.head())
        assert after is not None
        corrected += before not in (None, after)
        if answer is None and before and after.answer and run.status == "done":
            if before.solved == (verifier.judge(connection, run, after.answer) >= 1) != after.solved:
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
            f"The answer of {_some(in_prose)} mentions the label, but does not commit to it, so it scores 0. "
            "To count it as right, give a score as well, or name a verifier with `tracegym traces verifier`."
        )
    return corrected


def learn(connection: sqlite3.Connection) -> None:
    """Let the default verifier learn from all labels, and judge the runs again if that changed it."""
    scores = ((run.answer, rows.score(run)) for rows in _labelled(connection) for run in [rows.head()])
    pairs = [(answer, score.answer) for answer, score in scores if score and score.answer]
    before = verifier.matcher(connection)
    verifier.keep(connection, Matcher.learn(pairs), len(pairs))
    if verifier.matcher(connection) != before and not verifier.is_named(connection):
        _judge_again(connection)


def use_verifier(connection: sqlite3.Connection, spec: str | None) -> None:
    verifier.name(connection, spec)
    learn(connection)
    _judge_again(connection)


def _judge_again(connection: sqlite3.Connection) -> None:
    """A score that a person gave stays."""
    for rows in _labelled(connection):
        if (label := rows.label()) and label.outcome is None:
            rows.write_label(label)


def _labelled(connection: sqlite3.Connection) -> Iterator[Rows]:
    ids = connection.execute(
        "SELECT id FROM trajectories WHERE label IS NOT NULL ORDER BY started_at, number"
    )
    return (Rows(connection, from_column(id)) for (id,) in ids.fetchall())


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
