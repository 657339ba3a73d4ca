"""A person's choice to leave a run out of training. It reads as a tag, so that an export keeps it."""

import math
import sqlite3
import time
from typing import NamedTuple

from tracegym.core.splits import LEFT_OUT as LEFT_OUT
from tracegym.core.splits import TAG as TAG
from tracegym.recorders.sqlite import schema


class Exclusion(NamedTuple):
    """Of two, the greater is the later."""

    at: float
    #: False takes an earlier choice back.
    left_out: bool


def read(connection: sqlite3.Connection, number: int) -> Exclusion | None:
    if not schema.has(connection, "exclusions"):
        return None
    query = "SELECT decided_at, left_out FROM exclusions WHERE trajectory = ?"
    row = connection.execute(query, [number]).fetchone()
    return Exclusion(row[0], bool(row[1])) if row else None


def decide(connection: sqlite3.Connection, number: int, left_out: bool) -> None:
    """Later than the choice before it, even if that came from a machine with a fast clock."""
    before = read(connection, number)
    now = max(time.time(), math.nextafter(before.at, math.inf) if before else 0.0)
    take(connection, number, Exclusion(now, left_out))


def take(connection: sqlite3.Connection, number: int, choice: Exclusion) -> bool:
    """Keep the choice if it is later than the store's, and say whether it was."""
    if (before := read(connection, number)) and before >= choice:
        return False
    connection.execute("INSERT OR REPLACE INTO exclusions VALUES (?, ?, ?)", [number, *choice])
    return True


def tagged(connection: sqlite3.Connection, number: int, tags: dict[str, str]) -> dict[str, str]:
    """A run's own tags, with the choice over them."""
    if (choice := read(connection, number)) is None:
        return tags
    return tags | {TAG: LEFT_OUT} if choice.left_out else untagged(tags)


def untagged(tags: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in tags.items() if (name, value) != (TAG, LEFT_OUT)}
