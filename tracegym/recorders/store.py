"""The SQLite store: records trajectories as they happen, reads them back and labels them."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from pydantic import ValidationError

from tracegym.core.errors import InputError, TracegymError
from tracegym.core.step import Step
from tracegym.core.trajectory import Status, ToolResult, Trajectory, given_score
from tracegym.recorders import exact, listing, opening, pauses
from tracegym.recorders.database import Database
from tracegym.recorders.packing import StepPacker
from tracegym.recorders.rows import Rows, Table, from_column, to_column
from tracegym.recorders.summary import Stats, Summary, check_filters, only_match
from tracegym.recorders.unpacking import MALFORMED, fault

_PAGE = 256


class Store:
    """A file of trajectories, which any number of threads and processes may use at once.

    Raises InputError for a file that is not a store, and for a missing one when `create` is false.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self.path = opening.locate(path, create=create)
        self._database = Database(self.path, create=create)
        self._presence = self._database.presence
        self._packers: dict[str, StepPacker] = {}
        self._swept = False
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

    def stats(self) -> Stats:
        with self._reading() as (connection, gone):
            return listing.stats(connection, gone)

    def __len__(self) -> int:
        with self._database.transaction() as connection:
            return int(connection.execute("SELECT count(*) FROM trajectories").fetchone()[0])

    def __bool__(self) -> bool:
        """True even when empty, so that `if store:` does not skip the first recording."""
        return True

    def add(self, trajectory: Trajectory) -> None:
        """Write a whole trajectory. Adding it again does nothing; another with its id is an InputError."""
        with self._database.transaction(write=True) as connection:
            rows = Rows(connection, trajectory.id)
            if rows.number is None:
                rows.write_whole(trajectory)
            elif not rows.holds(trajectory):
                raise InputError(
                    f"{self.path} has a different trajectory with the id {trajectory.id!r}. Give a new id."
                )

    def score(self, task_or_trajectory_id: str, outcome: float, answer: str | None = None) -> int:
        """Label the trajectory with this id, or else every one of this task. Returns how many that is."""
        try:
            score = given_score(outcome, answer)
        except ValidationError as error:
            raise InputError(
                f"The label is wrong ({fault(error)}). Give a number, where 1 is solved, and text as answer."
            ) from error
        name = str(task_or_trajectory_id)
        label = exact.dumps({"outcome": score.outcome, "answer": score.answer})
        with self._database.transaction(write=True) as connection:
            for column in ("id", "task"):
                query = f"UPDATE trajectories SET outcome = ?, label = ?, labelled_at = ? WHERE {column} = ?"
                cursor = connection.execute(query, [score.outcome, label, time.time(), to_column(name)])
                if cursor.rowcount:
                    return cursor.rowcount
        raise InputError(
            f"{self.path} has no task or trajectory with the id {name!r}. Give a whole id, "
            "from `tracegym traces list --json`."
        )

    def episode_start(self, trajectory: Trajectory) -> None:
        with self._database.lock:
            if not self._swept:
                self._sweep()
            with self._database.transaction(write=True) as connection:
                Rows(connection, trajectory.id).write_head(trajectory, self._presence.enter(trajectory.id))

    def step(self, trajectory_id: str, index: int, step: Step) -> None:
        with self._database.lock:
            with self._database.transaction(write=True) as connection:
                rows = self._running(connection, trajectory_id, "steps", index)
                # Taken out until the commit, so that no later step copies from one that was not written.
                packer = self._packers.pop(trajectory_id, None) or StepPacker()
                rows.write_step(index, step, packer)
            self._packers[trajectory_id] = packer

    def tool_result(self, trajectory_id: str, index: int, result: ToolResult) -> None:
        with self._database.transaction(write=True) as connection:
            self._running(connection, trajectory_id, "tool_results", index).write_result(index, result)

    def episode_end(self, trajectory: Trajectory) -> None:
        """Also writes whatever could not be written when it happened."""
        with self._database.lock:
            goes_on = False
            try:
                with self._database.transaction(write=True) as connection:
                    rows = Rows(connection, trajectory.id)
                    goes_on = rows.has_gone_on_from(trajectory)
                    rows.write_end(trajectory)
            finally:
                if not goes_on:
                    self._packers.pop(trajectory.id, None)
                    self._presence.leave(trajectory.id)

    def resume(self, key: str) -> Trajectory | None:
        """Claim the run that paused last with this key. It is running again, and belongs to this process.

        It comes with its own score only: a label stays in the store, and counts when the run ends.
        """
        with self._database.lock:
            with self._database.transaction() as connection:  # most keys resume nothing, and need no write
                if pauses.newest(connection, to_column(key)) is None:
                    return None
            id = None
            try:
                with self._reading(write=True) as (connection, _):
                    if (found := pauses.newest(connection, to_column(key))) is None:
                        return None
                    rows = Rows(connection, id := from_column(found))
                    trajectory = pauses.resumed(rows.read(labelled=False))
                    rows.end_pause()
                    rows.write_head(trajectory, self._presence.enter(id))
            except BaseException:
                if id is not None:
                    self._presence.leave(id)
                raise
            self._packers[id] = StepPacker.after(trajectory.steps)
            return trajectory

    def close(self) -> None:
        """Let go of the file; unfinished runs become `interrupted`. Any later use opens it again."""
        with self._database.lock:
            self._packers.clear()
            self._presence.close()
            self._database.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def _running(self, connection: sqlite3.Connection, id: str, table: Table, index: int) -> Rows:
        """The rows of a run that is about to get entry `index` of `table`."""
        rows = Rows(connection, id)
        if rows.number is None:  # its start could not be written, or the file is new since then
            self._packers.pop(id, None)
            rows.write_head(Trajectory(id=id, started_at=time.time()), self._presence.enter(id))
        elif rows.has(table, index):
            raise InputError(f"The trajectory {id!r} has {table}[{index}] already. Give the next index.")
        return rows

    def _gone(self) -> list[str]:
        with self._database.transaction() as connection:
            return [writer for writer in listing.writers(connection) if not self._presence.is_alive(writer)]

    def _sweep(self) -> None:
        """Write down which runs were interrupted, so that readers need not keep asking."""
        if gone := self._gone():
            with self._database.transaction(write=True) as connection:
                listing.interrupt(connection, gone)
            for writer in gone:
                self._presence.sweep(writer)
        self._swept = True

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
