"""A store's connection: shared by threads, never carried over a fork, opened again when it is needed."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracegym.core.errors import warn
from tracegym.recorders import opening, schema
from tracegym.recorders.forks import ForkSafe
from tracegym.recorders.presence import Presence


class Database(ForkSafe):
    def __init__(self, path: Path, *, create: bool, read_only: bool = False) -> None:
        self.path = path
        self.presence = Presence(path)
        self._create = create
        self._read_only = read_only
        self._connection: sqlite3.Connection | None = None
        self._opened: tuple[int, ...] | None = None
        self._writable = True
        super().__init__()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """One snapshot, or one write that happens whole or not at all."""
        with self.lock:
            try:
                connection = self._connect()
                if write and not self._writable:
                    self.disconnect()  # so that the next attempt looks at the permissions again
                    raise opening.read_only(self.path)
                with connection:
                    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    if connection.execute("PRAGMA user_version").fetchone()[0] > len(schema.MIGRATIONS):
                        schema.version_of(connection, self.path)  # a newer tracegym has migrated it since
                    yield connection
            except sqlite3.Error as error:
                raise opening.explain(error, self.path) from error

    @contextmanager
    def between_transactions(self) -> Iterator[sqlite3.Connection]:
        """For the statements that cannot be part of one."""
        with self.lock:
            with self.transaction(write=True) as connection:
                pass
            try:
                yield connection
            except sqlite3.Error as error:
                raise opening.explain(error, self.path) from error

    def _connect(self) -> sqlite3.Connection:
        if self._connection is not None and self._identity() != self._opened:
            if self._writable:
                warn(f"{self.path} was removed or replaced while it was open, and is opened again.")
            self.disconnect()
        if self._connection is None:
            path = opening.locate(self.path, create=self._create)
            self._writable = not self._read_only and opening.writable(path)
            self._connection = opening.connect(self.path, create=self._create, write=self._writable)
            self._opened = self._identity()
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
