"""What a long run has done so far, kept on disk so that the next sitting can go on from it."""

import json
import os
import threading
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from tracegym.core.errors import InputError, describe, warn
from tracegym.core.hashing import value_hash
from tracegym.core.system import locks
from tracegym.core.system.files import make_folder, owner_only


class Log:
    """JSON values by key, in a file that only grows and that one process holds at a time.

    A key is any JSON values, and only its hash is written. Without a path, the log only remembers.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path, self._values, self._lock = path, dict[str, Any](), threading.Lock()
        self._file: FileIO | None = None
        if path is None:
            return
        self._made = [folder for folder in path.parents if not folder.exists()]
        make_folder(path.parent)
        file = FileIO(path, "a+", opener=owner_only)
        with suppress(OSError):  # some network file systems have no locks
            if not locks.lock_within(file.fileno(), 0):
                file.close()
                raise InputError(f"The same run is already writing to {path.parent.parent}.")
        self._file = file
        file.seek(0)
        for line in file.read().splitlines():
            with suppress(ValueError, TypeError):  # a line that a kill cut short, whose work is done again
                key, value = json.loads(line)
                self._values[key] = value

    def get(self, *key: object) -> Any:
        return self._values.get(_hash(key))

    def put(self, value: Any, *key: object) -> None:
        """A full disk is warned of, and stops nothing."""
        with self._lock:
            self._values[name := _hash(key)] = value
            if self._file is not None:
                try:
                    # The line break comes first, so that a line that was cut short cannot swallow this one.
                    self._file.write(b"\n" + json.dumps([name, value]).encode())
                except OSError as error:
                    warn(f"The run's progress cannot be saved in {self.path}: {describe(error)}")

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            if self._file is not None:
                self._file.truncate(0)

    def close(self) -> None:
        """An empty log leaves nothing behind."""
        with self._lock:
            file, self._file = self._file, None
        if file is None or self.path is None:
            return
        empty = not file.seek(0, os.SEEK_END)
        file.close()
        if empty:
            with suppress(OSError):  # a folder holds other files
                self.path.unlink()
                for folder in self._made:
                    folder.rmdir()


def _hash(key: object) -> str:
    return value_hash(key)[:32]
