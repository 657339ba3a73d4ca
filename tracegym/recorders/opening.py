"""Opens a store's file, and refuses any other file without changing it.

Only SQLite may open a database: closing any other descriptor of it drops the process's locks on it.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from io import FileIO
from pathlib import Path

from tracegym.core.errors import InputError, TracegymError
from tracegym.core.system import locks
from tracegym.core.system.files import make_folder, owner_only
from tracegym.recorders.sqlite import schema

#: How long a command waits for a locked store, and how long an agent that is being recorded does.
BUSY_SECONDS = 20.0
PATIENCE = 0.2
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


def locate(path: str | os.PathLike[str], *, create: bool) -> Path:
    """The real path of a trace file of either kind. With `create`, its folder is made."""
    try:
        real = Path(os.path.realpath(Path(path).expanduser()))
        if real.is_dir():
            raise InputError(f"{real} is a folder. Give a file, such as {real / 'traces.db'}.")
        if real.exists():
            if not real.is_file():
                raise InputError(f"{path} is a device or a pipe. Give an ordinary file.")
        elif create:
            make_folder(real.parent)
        else:
            raise InputError(f"There is no store at {real}. Check the path, or record some runs there first.")
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} cannot be used: {error}. Give a path that you can use.") from error
    return real


def beside(store: Path, path: Path, mode: str) -> FileIO:
    """Open a file that belongs to a store. It is for whoever the store is for, as SQLite's own files are."""
    file = FileIO(path, mode, opener=owner_only)
    with suppress(OSError):  # the file is someone else's, or the store has gone
        path.chmod(store.stat().st_mode & 0o666 | 0o600)
    return file


@contextmanager
def alone(store: Path, path: Path) -> Iterator[FileIO]:
    """A file beside the store, locked and open for appending. It is removed if it is left empty."""
    while True:
        with beside(store, path, "a+") as file:
            locks.lock(file.fileno())
            removed = True  # by whoever had the lock before
            with suppress(FileNotFoundError):
                removed = not os.path.samestat(os.fstat(file.fileno()), path.stat())
            try:
                if not removed:
                    yield file
                    return
            finally:
                if not removed and not file.seek(0, os.SEEK_END):
                    with suppress(OSError):
                        path.unlink()
                locks.unlock(file.fileno())


def damaged(path: Path, cause: object) -> InputError:
    return InputError(
        f"{path} is damaged ({cause}). Restore it from a copy, or try the `.recover` command of sqlite3."
    )


def read_only(path: Path) -> InputError:
    return InputError(f"{path} is read-only. Make it and its folder writable, or use a copy.")


def explain(error: sqlite3.Error, path: Path) -> TracegymError:
    code = _code(error)
    if code == sqlite3.SQLITE_NOTADB:
        return NotSqliteError(path)
    if code == sqlite3.SQLITE_READONLY:
        return read_only(path)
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


def _connect(path: Path, options: str) -> sqlite3.Connection:
    """It never waits for a lock: `Database` does, without holding up its other threads."""
    uri = f"{path.as_uri()}?{options}"
    with _creating:
        if options == "mode=rwc":
            with suppress(OSError):  # it exists, or SQLite will say why it cannot
                os.close(owner_only(path, os.O_CREAT | os.O_EXCL))
        return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)


def writable(path: Path) -> bool:
    return os.access(path.parent, os.W_OK) and (os.access(path, os.W_OK) or not path.exists())


def connect(path: Path, *, create: bool, write: bool) -> sqlite3.Connection:
    """A connection to a store. Without `write` it is not migrated, so reading needs only version 1."""
    size = path.stat().st_size if path.exists() else 0
    logged = any(Path(f"{path}{suffix}").exists() for suffix in ("-wal", "-journal"))
    if not size and create and path.suffix.lower() == ".jsonl":
        raise InputError(f"{path} is named as a JSONL trace, and a Store is SQLite. End the name in .db.")
    looked = False
    if write:
        looked = bool(size) and logged and _look_first(path)
        connection = _connect(path, "mode=rwc" if create else "mode=rw")
    elif writable(path) and not logged:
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
