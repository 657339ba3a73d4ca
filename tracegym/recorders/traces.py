"""Opens an existing trace file of either kind, going by its content."""

import os

from tracegym.recorders.jsonl import JsonlReader
from tracegym.recorders.sources import open_either
from tracegym.recorders.sqlite.store import Store

Traces = Store | JsonlReader


def open_traces(path: str | os.PathLike[str]) -> Traces:
    """Both kinds have `trajectories`, `summaries`, `get`, `stats`, `len` and `close`. Nothing is created."""
    return open_either(path, lambda real: Store(real, create=False))
