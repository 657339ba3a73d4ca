"""Connects to a store and runs transactions on it. Any other file is refused without being changed.

Only SQLite may open a database: closing any other descriptor of it drops the process's locks on it.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tracegym.core.errors import InputError, TracegymError, warn
from tracegym.core.system import locks
from tracegym.core.system.files import owner_only
from tracegym.recorders import paths
from tracegym.recorders.locking import ForkSafe, Presence
from tracegym.recorders.sqlite import schema

#: The seconds that a command waits for a locked store.
BUSY_TIMEOUT = 20.0
# Up to this size, checking every page takes milliseconds. Beyond it, damage is reported when it is met.
_CHECKED_BYTES = 4 << 20
# So that no thread has locks on a new file before the one that made it has closed it.
_creating = threading.Lock()


class LockedError(TracegymError):
    """Another connection has the store's lock."""


class NotSqliteError(InputError):
    """The file is of some other format."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is not a store: it is not an SQLite database, or its start is damaged. Give another "
            "path. A JSONL trace is read by `tracegym traces` and tracegym.open_traces."
        )


class Database(ForkSafe):
    """One connection, which threads share. It never crosses a fork, and is opened again when it is needed."""

    def __init__(self, path: Path, *, create: bool, read_only: bool = False) -> None:
        self.path = path
        self.presence = Presence(path)
        #: Seconds that a transaction waits for a lock, unless it is told. None is `BUSY_TIMEOUT`.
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
        for _ in locks.attempts(BUSY_TIMEOUT if wait is None else wait):
            begun = False
            try:
                with self.lock, self._connected(write) as connection:
                    self._begin(connection, write, sync)
                    begun = True
                    yield connection
                return
            except sqlite3.Error as error:
                failure = _explain(error, self.path)
                if begun or not isinstance(failure, LockedError):
                    raise failure from error
        raise failure

    @contextmanager
    def between_transactions(self) -> Iterator[sqlite3.Connection]:
        """For the statements that cannot be part of one."""
        with self.lock:
            with self.transaction(write=True) as connection:
                connection.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT * 1000:.0f}")
            try:
                yield connection
            except sqlite3.Error as error:
                raise _explain(error, self.path) from error
            finally:
                connection.execute("PRAGMA busy_timeout = 0")

    def _begin(self, connection: sqlite3.Connection, write: bool, sync: bool) -> None:
        """Takes every lock that the transaction will need."""
        if write:
            connection.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
        connection.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
        if connection.execute("PRAGMA user_version").fetchone()[0] > len(schema.MIGRATIONS):
            schema.version_of(connection, self.path)  # a newer tracegym has migrated it since

    def _connected(self, write: bool) -> sqlite3.Connection:
        if self._connection is not None and self._identity() != self._opened:
            if self._writable:
                warn(f"{self.path} was removed or replaced while it was open, and is opened again.")
            self.disconnect()
        if self._connection is None:
            path = paths.locate(self.path, create=self._create)
            self._writable = not self._read_only and paths.writable(path)
            self._connection = _open(self.path, create=self._create, write=self._writable)
            self._opened = self._identity()
        if write and not self._writable:
            self.disconnect()  # so that the next attempt looks at the permissions again
            raise not_writable(self.path)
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


def _open(path: Path, *, create: bool, write: bool) -> sqlite3.Connection:
    """A connection to a store. Without `write` it is not migrated, so reading needs only version 1."""
    size = path.stat().st_size if path.exists() else 0
    logged = any(Path(f"{path}{suffix}").exists() for suffix in ("-wal", "-journal"))
    if not size and create and path.suffix.lower() == ".jsonl":
        raise InputError(f"{path} is named as a JSONL trace, and a Store is SQLite. End the name in .db.")
    looked = False
    if write:
        looked = bool(size) and logged and _look_first(path)
        connection = _connect(path, "mode=rwc" if create else "mode=rw")
    elif paths.writable(path) and not logged:
        # A writer may come at any time. Only this mode removes the log that reading makes.
        connection = _connect(path, "mode=rw")
    else:
        # With no log there is no writer. `immutable` keeps SQLite from making a log that nobody can remove.
        connection = _connect(path, "mode=ro" if logged else "immutable=1&mode=ro")
    try:
        version = schema.version_of(connection, path) if looked else _inspect(connection, path, size)
        if not version and not create:
            raise InputError(f"{path} is an empty file, not yet a store. Record some runs there first.")
        if version < len(schema.MIGRATIONS) and (write or not version):
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            schema.migrate(connection, path)
        connection.execute("PRAGMA foreign_keys = ON")
    except BaseException:
        connection.close()
        raise
    return connection


def _connect(path: Path, options: str) -> sqlite3.Connection:
    """It never waits for a lock: `Database` does, without holding up its other threads."""
    uri = f"{path.as_uri()}?{options}"
    with _creating:
        if options == "mode=rwc":
            with suppress(OSError):  # it exists, or SQLite will say why it cannot
                os.close(owner_only(path, os.O_CREAT | os.O_EXCL))
        return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)


def _inspect(connection: sqlite3.Connection, path: Path, size: int) -> int:
    version = schema.version_of(connection, path)
    if size == 1 and not version:  # SQLite takes a file of one byte for an empty one
        raise NotSqliteError(path)
    if version and size <= _CHECKED_BYTES:
        [verdict] = connection.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise damaged(path, verdict.splitlines()[-1])
    return version


def _look_first(path: Path) -> bool:
    """Inspect the file read-only, and say whether that could be done in full.

    A connection that may write would fold a crashed program's log into its file, even to refuse it.
    """
    try:
        with closing(_connect(path, "mode=ro")) as connection:
            _inspect(connection, path, path.stat().st_size)
    except sqlite3.OperationalError as error:
        if _code(error) != sqlite3.SQLITE_READONLY:
            raise
        with closing(_connect(path, "immutable=1&mode=ro")) as connection:
            schema.version_of(connection, path)
        return False
    return True


def _explain(error: sqlite3.Error, path: Path) -> TracegymError:
    code = _code(error)
    if code == sqlite3.SQLITE_NOTADB:
        return NotSqliteError(path)
    if code == sqlite3.SQLITE_READONLY:
        return not_writable(path)
    if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM):
        return InputError(f"{path} cannot be opened. Check its permissions and its folder's, or use a copy.")
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
        return LockedError(f"{path} stayed locked by another program. End its transaction and try again.")
    # A missing table is SQLITE_ERROR, and text that is not UTF-8 has no code.
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR, 0):
        return damaged(path, str(error)[:100])
    return TracegymError(f"{path} cannot be used: {error}. Check that its disk works and has room.")


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def damaged(path: Path, cause: object) -> InputError:
    return InputError(
        f"{path} is damaged ({cause}). Restore it from a copy, or try the `.recover` command of sqlite3."
    )


def not_writable(path: Path) -> InputError:
    return InputError(f"{path} is read-only. Make it and its folder writable, or use a copy.")
