"""Opens an existing trace file of either kind, going by its content."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tracegym.recorders.database import Database
from tracegym.recorders.jsonl_reader import JsonlReader
from tracegym.recorders.opening import NotSqliteError, locate
from tracegym.recorders.store_reader import StoreReader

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
    """Leaves the file as it is: an older store is not even migrated."""
    return open_either(path, lambda real: StoreReader(Database(real, create=False, read_only=True)))
