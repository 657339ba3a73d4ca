"""A store's verifier, which judges each run whose label is only an answer: the user's, or the default."""

import hmac
import inspect
import sqlite3
from functools import lru_cache
from pathlib import Path

from tracegym.core.errors import InputError, describe
from tracegym.core.system import threads
from tracegym.core.trajectory import Task, Trajectory
from tracegym.core.verifiers import FIELD, Matcher, load_verifier, outcome_of
from tracegym.recorders import tagged_json
from tracegym.recorders.sqlite import schema


def named(connection: sqlite3.Connection) -> str | None:
    """A store may be a stranger's, so the code that it names is run only for the user who named it."""
    if not is_named(connection):
        return None
    spec, signature = connection.execute("SELECT named, signature FROM verifier").fetchone()
    if not hmac.compare_digest(_signature(spec).encode(), str(signature).encode()):
        raise InputError(
            f"The store's verifier is the function {spec!r}, which was named by another user or on another "
            "machine. If you trust it, name it again with `tracegym traces verifier`. Else add --default."
        )
    return str(spec)


def is_named(connection: sqlite3.Connection) -> bool:
    return schema.has_table(connection, "verifier") and bool(
        connection.execute("SELECT named FROM verifier").fetchone()[0]
    )


def set_named(connection: sqlite3.Connection, spec: str | None) -> None:
    """None goes back to the default."""
    if spec is not None:
        load_verifier(spec)
        source, _, function = spec.rpartition(":")
        if source.endswith(".py") and not spec.startswith(FIELD):
            spec = f"{Path(source).expanduser().resolve()}:{function}"
    connection.execute("UPDATE verifier SET named = ?, signature = ?", [spec, spec and _signature(spec)])


def matcher(connection: sqlite3.Connection) -> Matcher:
    return _matcher(connection.execute("SELECT matcher FROM verifier").fetchone()[0])


def save_matcher(connection: sqlite3.Connection, learnt: Matcher, labels: int) -> None:
    body = tagged_json.dumps([[*learnt.choices], [*learnt.rivals], learnt.field, sorted(learnt.remarks)])
    connection.execute("UPDATE verifier SET matcher = ?, learnt_from = ?, given_since = 0", [body, labels])


def count_labels(connection: sqlite3.Connection, labels: int) -> bool:
    """Whether it is time to learn again. To do so whenever labels grow by a quarter costs five passes."""
    connection.execute("UPDATE verifier SET given_since = given_since + ?", [labels])
    return bool(connection.execute("SELECT 4 * given_since >= learnt_from FROM verifier").fetchone()[0])


def judge(connection: sqlite3.Connection, run: Trajectory, label: str) -> float:
    """The run's outcome, if this is the right answer."""
    if run.answer is None:
        return 0.0
    task = run.task or Task(id=run.id)
    if (spec := named(connection)) is None:
        return float(matcher(connection).matches(run.answer, label, task.choices))
    function = load_verifier(spec)
    try:
        verdict = function(task, run.answer, label)
        verdict = threads.wait(verdict) if inspect.iscoroutine(verdict) else verdict
    except Exception as error:  # the user's code
        raise InputError(f"The verifier {spec} failed on the run {run.id!r}: {describe(error)}") from error
    return outcome_of(verdict, task)


@lru_cache(maxsize=8)
def _matcher(body: str) -> Matcher:
    choices, rivals, field, remarks = tagged_json.loads(body)
    return Matcher(tuple(choices), tuple(rivals), field, frozenset(remarks))


def _signature(spec: str) -> str:
    # Imported here, so that a store with the default verifier does not load the rules of redaction.
    from tracegym.recorders.redaction.placeholders import Key

    return "" if spec.startswith(FIELD) else Key().digest(spec, "verifier")
