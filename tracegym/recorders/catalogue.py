"""A trace file as SFT reads it: runs are chosen by their outlines, and read whole only to be trained on."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import suppress

from tracegym.core.message import Message
from tracegym.core.stored import Catalogue
from tracegym.core.trajectory import Step, Trajectory
from tracegym.recorders.jsonl import JsonlReader
from tracegym.recorders.sqlite.reader import StoreReader
from tracegym.recorders.sqlite.rows import Rows

_PAGE = 256
#: SFT goes through the outlines several times, so this many bytes of them are kept from the first.
MOST_KEPT = 64 << 20
_BLANK = Step(messages=[], output=Message(role="assistant"))


def catalogue_of(traces: StoreReader | JsonlReader) -> Catalogue:
    return _OfStore(traces) if isinstance(traces, StoreReader) else _OfTrace(traces)


class _OfTrace:
    """A JSONL trace is in memory already, packed."""

    def __init__(self, trace: JsonlReader) -> None:
        self._trace = trace

    def __iter__(self) -> Iterator[Trajectory]:
        return self._trace.trajectories()

    outlines = __iter__

    def read(self, id: str) -> Trajectory | None:
        return self._trace.get(id)


class _OfStore:
    """The runs that the store holds now. Those that come later are not in it."""

    def __init__(self, store: StoreReader) -> None:
        self._store = store
        self._ids = [each.id for each in store.summaries()]
        self._pages, self._room = dict[int, bytes](), MOST_KEPT

    def __iter__(self) -> Iterator[Trajectory]:
        return filter(None, map(self.read, self._ids))

    def read(self, id: str) -> Trajectory | None:
        return self._store._read(id)

    def outlines(self) -> Iterator[Trajectory]:
        for start in range(0, len(self._ids), _PAGE):
            yield from filter(None, self._page(start))

    def _page(self, start: int) -> list[Trajectory | None]:
        if start in self._pages:
            return list(pickle.loads(self._pages[start]))
        with self._store._reading() as (connection, gone):
            page = [_outline(connection, id, gone) for id in self._ids[start : start + _PAGE]]
        with suppress(RecursionError):  # a deeply nested input is read again instead
            if self._room > 0:
                self._pages[start] = pickle.dumps(page)
                self._room -= len(self._pages[start])
        return page


def _outline(connection: sqlite3.Connection, id: str, gone: list[str]) -> Trajectory | None:
    rows = Rows(connection, id)
    if rows.number is None:
        return None
    steps = [_BLANK.model_copy(update={"agent": agent, "model": model}) for agent, model in rows.speakers()]
    return rows.outline(gone).model_copy(update={"steps": steps})
