"""Tells a run that is going on from one whose process has gone.

While a writer has runs open, it holds a lock on an empty file beside the store. Unlike a process id, a lock
is never reused, means the same in every container, and does not follow a copy of the store.
"""

import re
import secrets
from contextlib import suppress
from io import FileIO
from pathlib import Path

from tracegym.core.system import locks
from tracegym.recorders import opening


class Presence:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._runs: set[str] = set()
        self._writer = ""
        self._file: FileIO | None = None

    def enter(self, run: str) -> str:
        """The writer's name, to be kept with the run. Once a name has gone, it never comes back."""
        if self._file is None:
            self._writer = secrets.token_hex(8)
            file = opening.beside(self._store, self._marker(self._writer), "x")
            locks.lock(file.fileno())
            self._file = file
        self._runs.add(run)
        return self._writer

    def leave(self, run: str) -> None:
        self._runs.discard(run)
        if not self._runs:
            self.close()

    def close(self) -> None:
        if self._file is not None:
            self.disown()
            self.sweep(self._writer)

    def disown(self) -> None:
        """Let go of this process's hold. After a fork, the parent's hold is not affected."""
        if self._file is not None:
            self._file.close()
        self._file = None
        self._runs.clear()

    def __del__(self) -> None:
        self.close()

    def is_alive(self, writer: str) -> bool:
        return _is_name(writer) and locks.is_locked(self._marker(writer))

    def sweep(self, writer: str) -> None:
        """Remove the file of a writer that has gone. One that stays behind does no harm."""
        if _is_name(writer):
            with suppress(OSError):
                self._marker(writer).unlink()

    def _marker(self, writer: str) -> Path:
        return Path(f"{self._store}-live-{writer}")


def _is_name(writer: str) -> bool:
    """A name is read from the store, which may be a stranger's, and becomes part of a path."""
    return bool(re.fullmatch("[0-9a-f]{16}", writer))
