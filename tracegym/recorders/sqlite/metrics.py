"""The metrics of training, in the store of the run."""

import math
import sqlite3
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tracegym.core.errors import TracegymError, warn
from tracegym.recorders.sqlite import schema
from tracegym.recorders.sqlite.rows import from_column, to_column

if TYPE_CHECKING:
    from tracegym.recorders.sqlite.reader import StoreReader


def write(store: "StoreReader", stage: str, step: int, metrics: Mapping[str, float]) -> None:
    """A run that resumes does its last steps again, so this step and later ones are replaced."""
    try:
        with store._database.transaction(write=True) as connection:
            put(connection, stage, step, metrics)
    except TracegymError as error:  # no reason to lose the training
        warn(f"Metrics cannot be stored: {error}")


def put(connection: sqlite3.Connection, stage: str, step: int, metrics: Mapping[str, float]) -> None:
    clear(connection, stage, step)
    rows = [(to_column(stage), step, to_column(name), value) for name, value in metrics.items()]
    connection.executemany("INSERT INTO metrics VALUES (?, ?, ?, ?)", rows)


def clear(connection: sqlite3.Connection, stage: str, first: int = 0) -> None:
    connection.execute("DELETE FROM metrics WHERE stage = ? AND step >= ?", [to_column(stage), first])


def read(store: "StoreReader") -> dict[str, dict[int, dict[str, float]]]:
    with store._database.transaction() as connection:
        return read_in(connection)


def read_in(connection: sqlite3.Connection) -> dict[str, dict[int, dict[str, float]]]:
    found: dict[str, dict[int, dict[str, float]]] = {}
    if schema.has(connection, "metrics"):
        for stage, step, name, value in connection.execute("SELECT * FROM metrics ORDER BY rowid"):
            steps = found.setdefault(from_column(stage), {})
            steps.setdefault(step, {})[from_column(name)] = math.nan if value is None else value
    return found
