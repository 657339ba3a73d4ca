"""Finds the trajectories that an id names."""

import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from tracegym.core.errors import InputError
from tracegym.recorders import listing
from tracegym.recorders.rows import from_column, to_column

# As `traces list` prints it. Anything shorter could be a ticket's number that begins an id by chance.
_SHORT_ID = re.compile("(?!0{4})[0-9a-f]{12,31}")


class Names:
    """Each lookup gives whole trajectory ids, and none for a name that the store does not know."""

    def __init__(self, connection: sqlite3.Connection, *, rollouts: bool = True) -> None:
        """Without `rollouts`, a task names its recordings and not the runs that a verifier scored on them."""
        self._connection = connection
        self._rollouts = rollouts

    def of_task(self, task: str) -> list[str]:
        query = "SELECT id, json_extract(head, '$.task.recorded_in') FROM trajectories WHERE task = ?"
        rows = self._connection.execute(query, [to_column(task)]).fetchall()
        recordings = [] if self._rollouts else [row for row in rows if row[1] is None]
        return [from_column(id) for id, _ in recordings or rows]

    def of_trajectory(self, id: str) -> list[str]:
        found = listing.ids_from(self._connection, id)
        if id in found:
            return [id]
        if not _SHORT_ID.fullmatch(id):
            return []
        found = [each for each in found if re.fullmatch("[0-9a-f]{32}", each)]
        if len(found) > 1:
            raise InputError(f"Several ids begin with {id!r}: {found[0]}, {found[1]}. Give more of it.")
        return found

    def of_either(self, name: str) -> list[str]:
        """A whole trajectory id comes first, then a task's id, then a short id."""
        if name in listing.ids_from(self._connection, name):
            return [name]
        return self.of_task(name) or self.of_trajectory(name)

    def like(self, name: str, columns: Sequence[str]) -> list[str]:
        """Other ids in these columns that a spreadsheet, or a person typing, could have turned into this."""
        found = self._by_look.get(_look(name), ())
        return sorted({other for column, other in found if column in columns and other != name})

    @cached_property
    def _by_look(self) -> dict[str, set[tuple[str, str]]]:
        found = defaultdict(set)
        for row in self._connection.execute("SELECT id, task FROM trajectories"):
            for column, spelt in zip(("id", "task"), row, strict=True):
                if spelt is not None:
                    name = from_column(spelt)
                    found[_look(name)].add((column, name))
                    if column == "id" and re.fullmatch("[0-9a-f]{32}", name):
                        found[_look(name[:12])].add((column, name[:12]))
        return found


def tidy(name: str) -> str:
    """Without the differences that nobody can see."""
    return unicodedata.normalize("NFC", name.strip())


def same_look(one: str, other: str) -> bool:
    return _look(one) == _look(other)


def _look(name: str) -> str:
    name = " ".join(tidy(name).casefold().split()).removeprefix("'")
    if re.fullmatch(r"\d{1,3}([,.' ]\d{3})+", name):
        name = re.sub(r"\D", "", name)
    number = re.fullmatch(r"\+?(\d+)([.,]0+)?", name)
    return number[1].lstrip("0") if number else name
