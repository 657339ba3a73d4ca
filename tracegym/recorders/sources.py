"""Opens an existing trace file of either kind, going by its content."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tracegym.core.errors import warn
from tracegym.recorders.jsonl import JsonlReader
from tracegym.recorders.opening import NotSqliteError, locate
from tracegym.recorders.sqlite.backlog import Backlog
from tracegym.recorders.sqlite.database import Database
from tracegym.recorders.sqlite.reader import StoreReader

Reader = TypeVar("Reader", bound=StoreReader)


def open_either(path: str | os.PathLike[str], open_store: Callable[[Path], Reader]) -> Reader | JsonlReader:
    name, colon, rest = os.fspath(path).partition(":")
    real = locate(rest if colon and name in ("sqlite", "jsonl") else path, create=False)
    if not real.stat().st_size:  # nothing recorded yet, whichever kind it was to become
        return JsonlReader(real)
    try:
        # SQLite looks first, since opening a database in any other way drops this process's locks on it.
        return open_store(real)
    except NotSqliteError:
        return JsonlReader(real)


def open_source(path: str | os.PathLike[str]) -> StoreReader | JsonlReader:
    """Only runs that wait beside the store are written to it. Otherwise an older one is not even migrated."""
    return open_either(path, _read_only)


def _read_only(path: Path) -> StoreReader:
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
