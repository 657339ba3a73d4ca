"""A store's connection: shared by threads, never carried over a fork, opened again when it is needed."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracegym.core.errors import warn
from tracegym.core.system import locks
from tracegym.recorders import opening
from tracegym.recorders.forks import ForkSafe
from tracegym.recorders.presence import Presence
from tracegym.recorders.sqlite import schema


class Database(ForkSafe):
    def __init__(self, path: Path, *, create: bool, read_only: bool = False) -> None:
        self.path = path
        self.presence = Presence(path)
        #: Seconds that a transaction waits for a lock, unless it is told. None is `opening.BUSY_SECONDS`.
        self.wait: float | None = None
        self._create = create
        self._read_only = read_only
        self._connection: sqlite3.Connection | None = None
        self._opened: tuple[int, ...] | None = None
        self._writable = True
        super().__init__()

    @contextmanager
    def transaction(
        self, *, write: bool = False, wait: float | None = None, sync: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """One snapshot, or one write that happens whole or not at all. Raises LockedError after `wait`.

        A commit outlives its process at once. With `sync` it also outlives a loss of power.
        """
        wait = self.wait if wait is None else wait
        for _ in locks.attempts(opening.BUSY_SECONDS if wait is None else wait):
            begun = False
            try:
                with self.lock, self._connect(write) as connection:
                    self._begin(connection, write, sync)
                    begun = True
                    yield connection
                return
            except sqlite3.Error as error:
                failure = opening.explain(error, self.path)
                if begun or not isinstance(failure, opening.LockedError):
                    raise failure from error
        raise failure

    @contextmanager
    def between_transactions(self) -> Iterator[sqlite3.Connection]:
        """For the statements that cannot be part of one."""
        with self.lock:
            with self.transaction(write=True) as connection:
                connection.execute(f"PRAGMA busy_timeout = {opening.BUSY_SECONDS * 1000:.0f}")
            try:
                yield connection
            except sqlite3.Error as error:
                raise opening.explain(error, self.path) from error
            finally:
                connection.execute("PRAGMA busy_timeout = 0")

    def _begin(self, connection: sqlite3.Connection, write: bool, sync: bool) -> None:
        """Takes every lock that the transaction will need."""
        if write:
            connection.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
        connection.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
        if connection.execute("PRAGMA user_version").fetchone()[0] > len(schema.MIGRATIONS):
            schema.version_of(connection, self.path)  # a newer tracegym has migrated it since

    def _connect(self, write: bool) -> sqlite3.Connection:
        if self._connection is not None and self._identity() != self._opened:
            if self._writable:
                warn(f"{self.path} was removed or replaced while it was open, and is opened again.")
            self.disconnect()
        if self._connection is None:
            path = opening.locate(self.path, create=self._create)
            self._writable = not self._read_only and opening.writable(path)
            self._connection = opening.connect(self.path, create=self._create, write=self._writable)
            self._opened = self._identity()
        if write and not self._writable:
            self.disconnect()  # so that the next attempt looks at the permissions again
            raise opening.read_only(self.path)
        return self._connection

    def _identity(self) -> tuple[int, ...] | None:
        """Changes when the connection no longer shows what is at the path."""
        try:
            file = self.path.stat()
        except OSError:
            return None
        if self._writable:
            return (file.st_dev, file.st_ino)
        # A read-only connection may be `immutable`, and so blind to a writer that came later.
        return (file.st_ino, file.st_mtime_ns, file.st_size, Path(f"{self.path}-wal").exists())

    def disconnect(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def __del__(self) -> None:
        self.disconnect()

    def before_fork(self) -> None:
        # A child would inherit SQLite's belief that it holds locks, even for connections of its own.
        self.disconnect()

    def in_child(self) -> None:
        self.presence.disown()
