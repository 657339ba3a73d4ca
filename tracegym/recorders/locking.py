"""Lets threads and processes share a trace file: locks on its sidecars, and locks that survive a fork."""

import os
import re
import secrets
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from tracegym.core.system import locks
from tracegym.recorders import paths

#: The seconds that an agent which is being recorded waits for a locked file.
RECORDING_TIMEOUT = 0.2


@contextmanager
def locked_sidecar(store: Path, path: Path) -> Iterator[FileIO]:
    """A file beside the store, locked and open for appending. It is removed if it is left empty."""
    while True:
        with paths.open_sidecar(store, path, "a+") as file:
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


class Presence:
    """Tells a run that is going on from one whose process has gone.

    While a writer has runs open, it holds a lock on an empty file beside the store. Unlike a process id, a
    lock is never reused, means the same in every container, and does not follow a copy of the store.
    """

    def __init__(self, store: Path) -> None:
        self._store = store
        self._runs: set[str] = set()
        self._writer = ""
        self._file: FileIO | None = None

    def enter(self, run: str) -> str:
        """The writer's name, to be kept with the run. Once a name has gone, it never comes back."""
        if self._file is None:
            self._writer = secrets.token_hex(8)
            file = paths.open_sidecar(self._store, self._marker(self._writer), "x")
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


class ForkSafe:
    """Has a `lock` that is never inherited in a locked state, and is told of each fork while it is held."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _forks.watch(self)

    def before_fork(self) -> None:
        """Put down whatever a child must not inherit."""

    def in_child(self) -> None:
        """Forget whatever belongs to the parent."""


class _Forks:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watched: weakref.WeakSet[ForkSafe] = weakref.WeakSet()
        self._held: list[ForkSafe] = []
        self._hooked = not hasattr(os, "register_at_fork")

    def watch(self, subject: ForkSafe) -> None:
        with self._lock:
            if not self._hooked:
                os.register_at_fork(before=self._hold, after_in_parent=self._free, after_in_child=self._child)
                self._hooked = True
            self._watched.add(subject)

    def _hold(self) -> None:
        self._lock.acquire()
        for subject in list(self._watched):
            subject.lock.acquire()
            self._held.append(subject)
            subject.before_fork()

    def _free(self) -> None:
        while self._held:
            self._held.pop().lock.release()
        self._lock.release()

    def _child(self) -> None:
        for subject in self._held:
            subject.in_child()
        self._free()


_forks = _Forks()
