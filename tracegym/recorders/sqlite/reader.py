"""Reads a store: lists its trajectories, counts them, and finds those that an id names."""

import json
import math
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from tracegym.core.errors import InputError, TracegymError, warn
from tracegym.core.trajectory import Status, Trajectory
from tracegym.recorders.serialization import MALFORMED, fault
from tracegym.recorders.sqlite import schema, verifier
from tracegym.recorders.sqlite.backlog import Backlog
from tracegym.recorders.sqlite.connection import Database, damaged
from tracegym.recorders.sqlite.rows import Rows, from_column, to_column
from tracegym.recorders.summary import Stats, Summary, add_up, check_filters, only_match

_PAGE = 256
#: Where a trajectory stands in the order: its start time, then its row number.
Place = tuple[float, int]
_GONE = "writer IN (SELECT value FROM json_each(:gone))"
STATUS = f"CASE WHEN status = 'running' AND {_GONE} THEN 'interrupted' ELSE status END"
# As `traces list` prints it. Anything shorter could be a ticket's number that begins an id by chance.
_SHORT_ID = re.compile("(?!0{4})[0-9a-f]{12,31}")


class StoreReader:
    """The methods of a `Store` that change nothing."""

    def __init__(self, database: Database) -> None:
        self.path = database.path
        self._database = database
        self._presence = database.presence
        with self._database.transaction():
            pass

    def trajectories(
        self,
        *,
        task: str | None = None,
        status: Status | None = None,
        scored: bool | None = None,
        limit: int | None = None,
    ) -> Iterator[Trajectory]:
        """Those in the store now, oldest first, read one at a time. The loop's body may use the store."""
        check_filters(status, limit)
        with self._reading() as (connection, _):
            [last] = connection.execute("SELECT coalesce(max(number), 0) FROM trajectories").fetchone()

        def stream(left: int) -> Iterator[Trajectory]:
            after = None
            while left:
                with self._reading() as (connection, gone):
                    page = list_page(
                        connection,
                        gone,
                        task=task,
                        status=status,
                        scored=scored,
                        limit=min(left, _PAGE),
                        after=after,
                        last=last,
                    )
                if not page:
                    return
                after = page[-1][0]
                for _, summary in page:
                    found = self._read(summary.id)
                    # It may have ended, or been labelled, since the page was read.
                    if found and status in (None, found.status) and scored in (None, bool(found.score)):
                        left -= 1
                        yield found

        return stream(last if limit is None else limit)

    def summaries(
        self,
        *,
        task: str | None = None,
        status: Status | None = None,
        scored: bool | None = None,
        limit: int | None = None,
        offset: int = 0,
        newest_first: bool = False,
    ) -> list[Summary]:
        """A page of a listing. No step is read."""
        check_filters(status, limit, offset)
        with self._reading() as (connection, gone):
            page = list_page(
                connection,
                gone,
                task=task,
                status=status,
                scored=scored,
                limit=limit,
                offset=offset,
                newest_first=newest_first,
            )
        return [summary for _, summary in page]

    def get(self, id: str) -> Trajectory:
        """The trajectory with this id, or the only one whose id begins so."""
        with self._reading() as (connection, gone):
            return Rows(connection, only_match(id, ids_from(connection, id), self.path)).read(gone)

    def has(self, id: str) -> bool:
        with self._reading() as (connection, _):
            return Rows(connection, id).number is not None

    def stats(self) -> Stats:
        query = (
            f"SELECT {STATUS}, count(*), sum(model_turns), sum(tool_calls), sum(tool_results), "
            "count(outcome), total(outcome >= 1) FROM trajectories GROUP BY 1"
        )
        with self._reading() as (connection, gone):
            return add_up(connection.execute(query, {"gone": json.dumps(gone)}).fetchall())

    def metrics(self) -> dict[str, dict[int, dict[str, float]]]:
        """Those of the training that kept its episodes here, by stage and then by step."""
        with self._database.transaction() as connection:
            return read_metrics(connection)

    def verifier(self) -> str | None:
        """The one that was named for this store. None for the default."""
        with self._database.transaction() as connection:
            return verifier.named(connection)

    def has_verifier(self) -> bool:
        """Whether one was named, also by someone whose code would not be run here."""
        with self._database.transaction() as connection:
            return verifier.is_named(connection)

    def __len__(self) -> int:
        with self._reading() as (connection, _):
            return int(connection.execute("SELECT count(*) FROM trajectories").fetchone()[0])

    def __bool__(self) -> bool:
        """True even when empty, so that `if store:` does not skip the first recording."""
        return True

    def close(self) -> None:
        self._database.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _gone(self) -> list[str]:
        """The writers that died with a run unfinished. Their runs read as `interrupted`."""
        with self._database.transaction() as connection:
            return [writer for writer in writers(connection) if not self._presence.is_alive(writer)]

    @contextmanager
    def _reading(self, *, write: bool = False) -> Iterator[tuple[sqlite3.Connection, list[str]]]:
        """A transaction, and the writers that are gone. Damaged rows become an InputError."""
        # Asked before the snapshot is taken: a run that ended in between must not look interrupted.
        gone = self._gone()
        with self._database.transaction(write=write) as connection:
            try:
                yield connection, gone
            except TracegymError:
                raise
            except MALFORMED as error:
                raise damaged(self.path, fault(error)) from error

    def _read(self, id: str) -> Trajectory | None:
        with self._reading() as (connection, gone):
            rows = Rows(connection, id)
            return None if rows.number is None else rows.read(gone)


def read_store(path: Path) -> StoreReader:
    """Only runs that wait beside the store are written to it. Otherwise an older one is not even migrated."""
    reader = StoreReader(Database(path, create=False, read_only=True))
    backlog = Backlog(database := Database(path, create=False))
    backlog.adopt_drafts()
    if backlog.size():
        reader.close()  # the last connection to close folds the log into the file, and this one cannot
        backlog.try_to_write()
        database.disconnect()
        if backlog.is_stuck:
            warn(f"{path} is locked, so its latest runs wait in {backlog.path} and are not read. Unlock it.")
    return reader


def list_page(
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


def writers(connection: sqlite3.Connection) -> list[str]:
    """Those that have left a run unfinished, alive or not."""
    query = "SELECT DISTINCT writer FROM trajectories WHERE status = 'running'"
    return [str(writer) for (writer,) in connection.execute(query)]


def mark_interrupted(connection: sqlite3.Connection, gone: Sequence[str]) -> None:
    query = f"UPDATE trajectories SET status = 'interrupted' WHERE status = 'running' AND {_GONE}"
    connection.execute(query, {"gone": json.dumps(gone)})


def read_metrics(connection: sqlite3.Connection) -> dict[str, dict[int, dict[str, float]]]:
    found: dict[str, dict[int, dict[str, float]]] = {}
    if schema.has_table(connection, "metrics"):
        for stage, step, name, value in connection.execute("SELECT * FROM metrics ORDER BY rowid"):
            steps = found.setdefault(from_column(stage), {})
            steps.setdefault(step, {})[from_column(name)] = math.nan if value is None else value
    return found


class IdResolver:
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


def ids_from(connection: sqlite3.Connection, prefix: str) -> list[str]:
    """The first two ids that begin with `prefix`."""
    query = "SELECT id FROM trajectories WHERE id >= ? ORDER BY id LIMIT 2"
    ids = [from_column(found) for (found,) in connection.execute(query, [to_column(prefix)]).fetchall()]
    return [found for found in ids if found.startswith(prefix)]
