"""A person's choice to leave a run out of training."""

import sqlite3
from typing import NamedTuple

from tracegym.core.splits import LEFT_OUT, TAG
from tracegym.recorders.sqlite import schema


class Exclusion(NamedTuple):
    """A person's choice to leave a run out of training. Of two, the greater is the later."""

    at: float
    #: False takes an earlier choice back.
    left_out: bool


def read_exclusion(connection: sqlite3.Connection, number: int) -> Exclusion | None:
    if not schema.has_table(connection, "exclusions"):
        return None
    query = "SELECT decided_at, left_out FROM exclusions WHERE trajectory = ?"
    row = connection.execute(query, [number]).fetchone()
    return Exclusion(row[0], bool(row[1])) if row else None


def take(connection: sqlite3.Connection, number: int, choice: Exclusion) -> bool:
    """Keep the choice if it is later than the store's, and say whether it was."""
    if (before := read_exclusion(connection, number)) and before >= choice:
        return False
    connection.execute("INSERT OR REPLACE INTO exclusions VALUES (?, ?, ?)", [number, *choice])
    return True


def untagged(tags: dict[str, str]) -> dict[str, str]:
    """Without the tag that an exclusion reads as, which is there so that an export keeps it."""
    return {name: value for name, value in tags.items() if (name, value) != (TAG, LEFT_OUT)}
