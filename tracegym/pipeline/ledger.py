"""The finished episodes and the spending of a `collect` or `eval`, kept on disk so that it can resume."""

import json
import os
import threading
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path
from typing import Any, Self

from tracegym.core.episode import StoreSpec
from tracegym.core.errors import describe, warn
from tracegym.core.hashing import value_hash
from tracegym.core.noun import Noun
from tracegym.core.registry import registry
from tracegym.core.system import locks
from tracegym.core.system.files import make_folder, owner_only
from tracegym.core.trajectory import ToolResult
from tracegym.evaluation.results import TaskResult
from tracegym.recorders.sources import open_source

FOLDER = ".tracegym-progress"
_WITHHELD = "(not kept from the earlier sitting)"


class Entry(Noun):
    """All that a result needs of one episode."""

    job: str
    result: TaskResult
    #: For the confusion table, so written only for a task with choices.
    answer: str | None = None
    #: Calls that were blocked or had no recorded result, without their arguments.
    calls: list[ToolResult] = []
    model_called: bool
    #: Whether it was meant for the store.
    for_store: bool

    def with_text(self, task: str, answer: str | None, label: str | None, error: str | None) -> Self:
        result = self.result.model_copy(update={"task": task, "label": label, "error": error})
        return self.model_copy(update={"answer": answer, "result": result})


class Ledger:
    """One JSON line for each event. Without a file it only remembers. A private one writes no text."""

    def __init__(self, file: FileIO | None = None, private: bool = False) -> None:
        self.entries: dict[str, Entry] = {}
        #: The trajectories that the store had the like of.
        self.duplicates = set[str]()
        self.spent: float | None = None
        self.finished = False
        self._file, self._private, self._lock = file, private, threading.Lock()

    @property
    def lasting(self) -> bool:
        return self._file is not None

    def add(self, entry: Entry) -> None:
        if self._private:
            entry = entry.with_text("", None, None, entry.result.error and _WITHHELD)
        self._append({"episode": entry.model_dump()})

    def charge(self, dollars: float) -> None:
        self._append({"spent": float(dollars)})

    def mark_duplicate(self, trajectory: str) -> None:
        self.duplicates.add(trajectory)
        self._append({"duplicate": trajectory})

    def finish(self) -> None:
        self._append({"finished": True})

    def read(self) -> None:
        assert self._file is not None
        self._file.seek(0)
        for line in self._file.read().splitlines():
            with suppress(ValueError):  # a line that a crash cut short, whose episode is run again
                match event := json.loads(line):
                    case {"episode": dict(fields)}:
                        entry = Entry.model_validate(fields)
                        self.entries[entry.job] = entry
                    case {"spent": float(dollars)}:
                        self.spent = (self.spent or 0) + dollars
                    case {"duplicate": str(trajectory)}:
                        self.duplicates.add(trajectory)
                self.finished = event == {"finished": True}

    def close(self) -> None:
        if (file := self._file) is not None:
            self._file, empty = None, not file.seek(0, os.SEEK_END)
            file.close()
            if empty:
                with suppress(OSError):  # other runs' files are in the folder
                    (path := Path(str(file.name))).unlink()
                    path.parent.rmdir()

    def _append(self, event: dict[str, Any]) -> None:
        with self._lock:
            if self._file is not None:
                try:
                    # The line break comes first, so that a line that was cut short cannot swallow this one.
                    self._file.write(b"\n" + json.dumps(event).encode())
                except OSError as error:
                    warn(f"The run's progress cannot be saved in {self._file.name!s}: {describe(error)}")


def open_ledger(
    anchor: Path | None, identity: str | None, store: StoreSpec | None, resume: bool | None, redacts: bool
) -> Ledger:
    """That of the run with this identity that writes to `anchor`, with the episodes that still stand."""
    if anchor is None or identity is None:
        return Ledger()
    path = (
        anchor.absolute().parent / FOLDER / f"{value_hash(anchor.name, identity, store is None)[:24]}.jsonl"
    )
    if os.access(path, os.F_OK) and locks.is_locked(path):  # the folder may be another user's
        warn(f"The same run is already writing to {anchor}. This one starts afresh, and cannot be resumed.")
        return Ledger()
    try:
        make_folder(path.parent)
        file = FileIO(path, "a+", opener=owner_only)
        locks.lock(file.fileno())
    except OSError as error:
        warn(f"This run cannot be resumed if it is interrupted: {describe(error)}")
        return Ledger()
    kept = path_of(store)
    # Text that is in a store must be nowhere else, or deleting or redacting it there would leave a copy.
    ledger = Ledger(file, private := redacts or kept is not None)
    ledger.read()
    if resume is False or (ledger.finished and not resume) or (kept and not kept.exists()):
        file.truncate(0)
        return Ledger(file, private)
    if kept and ledger.entries:
        _match_store(ledger, kept, redacts)
    return ledger


def _match_store(ledger: Ledger, store: Path, redacts: bool) -> None:
    """Give the entries their text back, and drop those whose run the store should have and lacks.

    An entry is written before its trajectory, so a crash between the two doubles nothing.
    """
    missing = {entry.result.trajectory: entry for entry in ledger.entries.values() if entry.for_store}
    with closing(open_source(store)) as traces:
        for run in traces.trajectories(scored=True):
            if (entry := missing.pop(run.id, None)) and run.task and run.score and not redacts:
                ledger.entries[entry.job] = entry.with_text(
                    run.task.id, run.answer, run.score.answer, run.error
                )
    for id in missing.keys() - ledger.duplicates:
        del ledger.entries[missing[id].job]


def path_of(store: StoreSpec | None) -> Path | None:
    """The file of an SQLite or JSONL store. None for another recorder's."""
    if not isinstance(store, str | os.PathLike):
        own = type(store).__module__.startswith("tracegym.recorders.")
        return Path(path) if own and (path := getattr(store, "path", None)) else None
    name, colon, rest = (text := os.fspath(store)).partition(":")
    if colon and name in registry().entries("recorder"):
        return Path(rest).expanduser() if name in ("sqlite", "jsonl") else None
    return Path(text).expanduser()
