"""The reading half of the SQLite store."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tracegym.core.errors import TracegymError
from tracegym.core.trajectory import Status, Trajectory
from tracegym.recorders import opening
from tracegym.recorders.packing import MALFORMED, fault
from tracegym.recorders.sqlite import listing, metrics, verifier
from tracegym.recorders.sqlite.database import Database
from tracegym.recorders.sqlite.merging import Copy
from tracegym.recorders.sqlite.rows import Rows
from tracegym.recorders.summary import Stats, Summary, check_filters, only_match

_PAGE = 256


class StoreReader:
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
                    page = listing.page(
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
            page = listing.page(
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
            return Rows(connection, only_match(id, listing.ids_from(connection, id), self.path)).read(gone)

    def has(self, id: str) -> bool:
        with self._reading() as (connection, _):
            return Rows(connection, id).number is not None

    def stats(self) -> Stats:
        with self._reading() as (connection, gone):
            return listing.stats(connection, gone)

    def metrics(self) -> dict[str, dict[int, dict[str, float]]]:
        """Those of the training that kept its episodes here, by stage and then by step."""
        return metrics.read(self)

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

    def copies(self) -> Iterator[Copy]:
        """Each trajectory apart from its label, for a merge."""
        for summary in self.summaries():
            with self._reading() as (connection, gone):
                if (rows := Rows(connection, summary.id)).number is None:
                    continue
                copy = Copy(rows.read(gone, labelled=False), rows.label(), rows.exclusion())
            yield copy

    def close(self) -> None:
        self._database.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _gone(self) -> list[str]:
        with self._database.transaction() as connection:
            return [writer for writer in listing.writers(connection) if not self._presence.is_alive(writer)]

    @contextmanager
    def _reading(self, *, write: bool = False) -> Iterator[tuple[sqlite3.Connection, list[str]]]:
        # Asked before the snapshot is taken: a run that ended in between must not look interrupted.
        gone = self._gone()
        with self._database.transaction(write=write) as connection:
            try:
                yield connection, gone
            except TracegymError:
                raise
            except MALFORMED as error:
                raise opening.damaged(self.path, fault(error)) from error

    def _read(self, id: str) -> Trajectory | None:
        with self._reading() as (connection, gone):
            rows = Rows(connection, id)
            return None if rows.number is None else rows.read(gone)
