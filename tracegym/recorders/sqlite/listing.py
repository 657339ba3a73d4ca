"""Lists a store's trajectories, and finds those that an id names. Each page comes from an index."""

import json
import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tracegym.core.errors import InputError
from tracegym.recorders.sqlite.rows import from_column, to_column
from tracegym.recorders.summary import Stats, Summary, add_up

#: Where a trajectory stands in the order: its start time, then its row number.
Place = tuple[float, int]
_GONE = "writer IN (SELECT value FROM json_each(:gone))"
STATUS = f"CASE WHEN status = 'running' AND {_GONE} THEN 'interrupted' ELSE status END"
# As `traces list` prints it. Anything shorter could be a ticket's number that begins an id by chance.
_SHORT_ID = re.compile("(?!0{4})[0-9a-f]{12,31}")


def writers(connection: sqlite3.Connection) -> list[str]:
    """Those that have left a run unfinished, alive or not."""
    query = "SELECT DISTINCT writer FROM trajectories WHERE status = 'running'"
    return [str(writer) for (writer,) in connection.execute(query)]


def interrupt(connection: sqlite3.Connection, gone: Sequence[str]) -> None:
    query = f"UPDATE trajectories SET status = 'interrupted' WHERE status = 'running' AND {_GONE}"
    connection.execute(query, {"gone": json.dumps(gone)})


def page(
    connection: sqlite3.Connection,
    gone: Sequence[str],
    *,
    task: str | None,
    status: str | None,
    scored: bool | None,
    limit: int | None,
    offset: int = 0,
    newest_first: bool = False,
    after: Place | None = None,
    last: int | None = None,
) -> list[tuple[Place, Summary]]:
    """`gone` names the writers whose runs are interrupted; `last` is the highest row number to include."""
    conditions = {
        "task = :task": task is not None,
        # The first half is what an index can answer. A task's index is the better one, hence the plus.
        f"{'+' * (task is not None)}status IN (:status, :stored) AND {STATUS} = :status": status is not None,
        "(outcome IS NOT NULL) = :scored": scored is not None,
        "(started_at, number) > (:time, :number)": after is not None,
        "+number <= :last": last is not None,
    }
    where = " AND ".join(condition for condition, wanted in conditions.items() if wanted) or "1"
    if status != "interrupted" or not gone:
        where = where.replace("IN (:status, :stored)", "= :status")  # one range of the index needs no sorting
    order = "DESC" if newest_first else "ASC"
    values: dict[str, Any] = {
        "task": None if task is None else to_column(str(task)),
        "status": status,
        "stored": "running",
        "gone": json.dumps(gone),
        "scored": scored,
        "time": after and after[0],
        "number": after and after[1],
        "last": last,
        "limit": -1 if limit is None else min(limit, 1 << 62),
        "offset": min(offset, 1 << 62),
    }
    query = (
        f"SELECT number, id, task, {STATUS}, origin, started_at, model_turns, tool_calls, tool_results, "
        f"outcome FROM trajectories WHERE {where} ORDER BY started_at {order}, number {order} "
        "LIMIT :limit OFFSET :offset"
    )
    return [_entry(*row) for row in connection.execute(query, values).fetchall()]


def _entry(number: int, *columns: Any) -> tuple[Place, Summary]:
    row = dict(zip(Summary.model_fields, columns, strict=True))
    names = {key: from_column(row[key]) for key in ("id", "task") if row[key]}
    return (row["started_at"], number), Summary(**row | names | {"started_at": row["started_at"] or None})


def ids_from(connection: sqlite3.Connection, prefix: str) -> list[str]:
    """The first two ids that begin with `prefix`."""
    query = "SELECT id FROM trajectories WHERE id >= ? ORDER BY id LIMIT 2"
    ids = [from_column(found) for (found,) in connection.execute(query, [to_column(prefix)]).fetchall()]
    return [found for found in ids if found.startswith(prefix)]


def stats(connection: sqlite3.Connection, gone: Sequence[str]) -> Stats:
    query = (
        f"SELECT {STATUS}, count(*), sum(model_turns), sum(tool_calls), sum(tool_results), count(outcome), "
        "total(outcome >= 1) FROM trajectories GROUP BY 1"
    )
    return add_up(connection.execute(query, {"gone": json.dumps(gone)}).fetchall())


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
        found = ids_from(self._connection, id)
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
        if name in ids_from(self._connection, name):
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
