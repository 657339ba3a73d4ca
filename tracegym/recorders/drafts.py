"""What is held back from a store until a run ends, kept beside it in case the process dies first.

A draft is a JSONL trace of one run. Its writer removes it when the run is written. Otherwise, whoever next
opens the store takes it in.
"""

import glob
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Protocol

from tracegym.core.trajectory import Step, ToolResult, Trajectory
from tracegym.recorders import paths
from tracegym.recorders.events import append_event
from tracegym.recorders.locking import ForkSafe, Presence
from tracegym.recorders.serialization import StepPacker, inline, pack, pack_head

#: A run's head, or one of its steps or tool results.
Part = Trajectory | Step | ToolResult


class Draft(Protocol):
    def add(self, index: int, part: Part) -> None: ...

    def replace(self, parts: Iterable[tuple[int, Part]]) -> None: ...

    def holds(self, texts: Iterable[str]) -> bool:
        """Whether any of them is in it."""

    def retract(self) -> None:
        """Take back the tool results that came after all else."""

    def discard(self) -> None: ...


class DraftFile(ForkSafe):
    def __init__(self, store: Path, id: str) -> None:
        self._store, self._id, self._packer = store, id, StepPacker()
        self._presence, self._before_results = Presence(store), 0
        super().__init__()
        self._path = Path(f"{store}-draft-{self._presence.enter(id)}")

    def add(self, index: int, part: Part) -> None:
        with paths.open_sidecar(self._store, self._path, "a+") as file:
            self._append(file, index, part)

    def replace(self, parts: Iterable[tuple[int, Part]]) -> None:
        self._packer, self._before_results, new = StepPacker(), 0, Path(f"{self._path}.new")
        with paths.open_sidecar(self._store, new, "w+") as file:
            for index, part in parts:
                self._append(file, index, part)
        new.replace(self._path)

    def holds(self, texts: Iterable[str]) -> bool:
        written = self._path.read_bytes() if self._path.exists() else b""
        spelt = (json.dumps(each, ensure_ascii=False)[1:-1] for each in texts)
        return any(each.encode(errors="surrogatepass") in written for each in spelt)

    def retract(self) -> None:
        os.truncate(self._path, self._before_results)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        self._presence.close()

    def in_child(self) -> None:
        self._presence.disown()

    def _append(self, file: FileIO, index: int, part: Part) -> None:
        if isinstance(part, Trajectory):
            append_event(file, "start", self._id, pack_head(part, inline))
        elif isinstance(part, ToolResult):
            append_event(file, "tool_result", self._id, pack(part, inline), index=index)
        else:
            # Taken out until the line is whole, so that no later step copies from one that was not written.
            packer, self._packer = self._packer, StepPacker()
            append_event(file, "step", self._id, packer.pack(index, part, inline), index=index)
            self._packer = packer
        if not isinstance(part, ToolResult):
            self._before_results = os.fstat(file.fileno()).st_size


def adopt(store: Path, keep: Callable[[Path], None]) -> None:
    """Give `keep` each draft whose writer has gone, and then remove it."""
    if not paths.writable(store):
        return
    presence = Presence(store)
    for path in store.parent.glob(f"{glob.escape(store.name)}-draft-{'[0-9a-f]' * 16}"):
        if not presence.is_alive(writer := path.name[-16:]):
            with suppress(FileNotFoundError):  # another has just taken it
                keep(path)
                path.unlink()
            Path(f"{path}.new").unlink(missing_ok=True)
            presence.sweep(writer)
