"""Writes the metrics of a training to its store."""

import sqlite3
from collections.abc import Mapping

from tracegym.core.errors import TracegymError, warn
from tracegym.recorders.sqlite.reader import StoreReader
from tracegym.recorders.sqlite.rows import to_column


def write(store: StoreReader, stage: str, step: int, metrics: Mapping[str, float]) -> None:
    """A run that resumes does its last steps again, so this step and later ones are replaced."""
    try:
        with store._database.transaction(write=True) as connection:
            put_metrics(connection, stage, step, metrics)
    except TracegymError as error:  # no reason to lose the training
        warn(f"Metrics cannot be stored: {error}")


def put_metrics(connection: sqlite3.Connection, stage: str, step: int, metrics: Mapping[str, float]) -> None:
    clear_metrics(connection, stage, step)
    rows = [(to_column(stage), step, to_column(name), value) for name, value in metrics.items()]
    connection.executemany("INSERT INTO metrics VALUES (?, ?, ?, ?)", rows)


def clear_metrics(connection: sqlite3.Connection, stage: str, first: int = 0) -> None:
    connection.execute("DELETE FROM metrics WHERE stage = ? AND step >= ?", [to_column(stage), first])
