"""The store behind the viewer. Each request opens it anew, so between requests nothing of it is held."""

import os
import shlex
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tracegym.core.episode import Located, layers
from tracegym.core.errors import InputError
from tracegym.core.trajectory import Trajectory
from tracegym.recorders import paths
from tracegym.recorders.sqlite import search
from tracegym.recorders.sqlite.connection import Database, not_writable
from tracegym.recorders.sqlite.reader import StoreReader
from tracegym.recorders.sqlite.rows import from_column, to_column
from tracegym.recorders.sqlite.store import Store
from tracegym.recorders.traces import open_read_only

T = TypeVar("T")


class Source:
    """A JSONL trace is shown through a temporary store, which takes in what the trace gains."""

    def __init__(self, store: str | os.PathLike[str]) -> None:
        if not isinstance(store, str | os.PathLike):
            if not isinstance(own := [None, *layers(store)][-1], Located):
                kind = type(store).__name__
                raise InputError(f"Cannot view a {kind}. Give the path of a store or a JSONL trace.")
            store = own.path
        inside = Path(store).expanduser() / "traces.db"
        with closing(open_read_only(inside if os.path.isfile(inside) else store)) as traces:  # noqa: PTH113
            self.path, self.folder = traces.path, traces.path.parent
            self._scratch = None if isinstance(traces, StoreReader) else tempfile.TemporaryDirectory()
        self._copied: object = None
        self._cache: dict[str, tuple[object, Any]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[StoreReader]:
        """Takes no lock that a writer would wait for, and does not migrate an older store."""
        path = self._copy(Path(self._scratch.name)) if self._scratch else self.path
        with StoreReader(Database(path, create=False, read_only=True)) as store:
            yield store

    def writing(self) -> Store:
        if reason := self.why_read_only():
            raise InputError(reason)
        return Store(self.path, create=False)

    def why_read_only(self) -> str | None:
        if self._scratch:
            command = f"tracegym traces merge {shlex.quote(str(self.path))} --store NEW.db"
            return f"A JSONL trace takes no labels. Make a store of it with `{command}`, and view that."
        return None if paths.writable(self.path) else str(not_writable(self.path))

    def trajectory(self, key: str) -> Trajectory:
        with self.reading() as store:
            return store.get(id_of(key))

    def cached(self, name: str, compute: Callable[[StoreReader], T]) -> T:
        """Computed again only when the store's runs have changed."""
        with self.reading() as store:
            revision, kept = search.revision(store), self._cache.get(name)
            if kept is None or kept[0] != revision:
                kept = self._cache[name] = revision, compute(store)
        value: T = kept[1]
        return value

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()

    def _copy(self, folder: Path) -> Path:
        with self._lock:
            file = paths.locate(self.path, create=False).stat()
            if self._copied != (now := (file.st_mtime_ns, file.st_size)):
                with Store(folder / "copy.db") as copy:
                    copy.merge(self.path)
                self._copied = now
        return folder / "copy.db"


def key_of(id: str) -> str:
    """A trajectory's id in ASCII, since a URL cannot hold all that an id can."""
    return to_column(id)


def id_of(key: str) -> str:
    try:
        return from_column(key) if key.isascii() else key
    except UnicodeError:
        return key


def relative_path(path: str | Path) -> str:
    """From the working folder, if it is in there."""
    with suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return str(path)
