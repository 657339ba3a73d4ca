"""The store's index of paused runs, by the keys that resume them."""

import math
import sqlite3
from collections.abc import Container, Iterable

from tracegym.core.trajectory import Trajectory


def paused_at(trajectory: Trajectory) -> float:
    """Of several runs that wait on one key, the one that paused last is resumed."""
    when = trajectory.ended_at or trajectory.started_at or 0.0
    return when if math.isfinite(when) else 0.0


def resumed(trajectory: Trajectory, keys: Iterable[str] = ()) -> Trajectory:
    """A paused trajectory as it is once it runs again."""
    return trajectory.model_copy(
        update={"status": "running", "resume_keys": [*keys], "ended_at": None, "error": None}
    )


def index(connection: sqlite3.Connection, number: int, keys: list[str], when: float) -> None:
    """The run now waits on these keys and no others."""
    connection.execute("DELETE FROM pauses WHERE trajectory = ? AND key IS NOT NULL", [number])
    connection.executemany("INSERT INTO pauses VALUES (?, ?, ?)", [(number, key, when) for key in set(keys)])


def newest(connection: sqlite3.Connection, key: str, besides: Container[str] = ()) -> str | None:
    """The id of the run that `key` resumes. Keys and ids are spelt as columns hold them."""
    rows = connection.execute(
        "SELECT id FROM pauses JOIN trajectories ON number = trajectory WHERE key = ? "
        "ORDER BY paused_at DESC, trajectory DESC",
        [key],
    ).fetchall()
    return next((id for (id,) in rows if id not in besides), None)


def mark_over(connection: sqlite3.Connection, number: int) -> None:
    connection.execute("UPDATE pauses SET key = NULL WHERE trajectory = ?", [number])


def is_over(connection: sqlite3.Connection, number: int, trajectory: Trajectory) -> bool:
    """Whether this is the run as it was at a pause from which it has gone on."""
    if trajectory.status != "paused" or trajectory.ended_at is None:
        return False
    query = "SELECT 1 FROM pauses WHERE trajectory = ? AND key IS NULL AND paused_at = ?"
    return connection.execute(query, [number, trajectory.ended_at]).fetchone() is not None
