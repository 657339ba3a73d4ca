"""Opens an existing trace file of either kind, going by its content."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tracegym.recorders import paths
from tracegym.recorders.jsonl import JsonlReader
from tracegym.recorders.sqlite.connection import NotSqliteError
from tracegym.recorders.sqlite.reader import StoreReader, read_store
from tracegym.recorders.sqlite.store import Store

TraceFile = Store | JsonlReader
_Reader = TypeVar("_Reader", bound=StoreReader)


def open_traces(path: str | os.PathLike[str]) -> TraceFile:
    """Both kinds have `trajectories`, `summaries`, `get`, `stats`, `len` and `close`. Nothing is created."""
    return _open_either(path, lambda real: Store(real, create=False))


def open_read_only(path: str | os.PathLike[str]) -> StoreReader | JsonlReader:
    """For a caller that only reads. An older store is not migrated, unless runs wait beside it."""
    return _open_either(path, read_store)


def _open_either(
    path: str | os.PathLike[str], open_store: Callable[[Path], _Reader]
) -> _Reader | JsonlReader:
    name, colon, rest = os.fspath(path).partition(":")
    real = paths.locate(rest if colon and name in ("sqlite", "jsonl") else path, create=False)
    if not real.stat().st_size:  # nothing recorded yet, whichever kind it was to become
        return JsonlReader(real)
    try:
        # SQLite looks first, since opening a database in any other way drops this process's locks on it.
        return open_store(real)
    except NotSqliteError:
        return JsonlReader(real)
