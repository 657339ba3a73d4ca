"""Opens an existing trace file of either kind, going by its content."""

import os

from tracegym.recorders.jsonl_reader import JsonlReader
from tracegym.recorders.opening import NotSqliteError, locate
from tracegym.recorders.store import Store

Traces = Store | JsonlReader


def open_traces(path: str | os.PathLike[str]) -> Traces:
    """Both kinds have `trajectories`, `summaries`, `get`, `stats`, `len` and `close`. Nothing is created."""
    name, colon, rest = os.fspath(path).partition(":")
    real = locate(rest if colon and name in ("sqlite", "jsonl") else path, create=False)
    if not real.stat().st_size:  # nothing recorded yet, whichever kind it was to become
        return JsonlReader(real)
    try:
        # SQLite looks first, since opening a database in any other way drops this process's locks on it.
        return Store(real, create=False)
    except NotSqliteError:
        return JsonlReader(real)
