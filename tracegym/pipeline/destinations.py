"""Where results go. Each place is checked before long work starts, and nothing in it is replaced."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field

from tracegym.core.episode import Closable, Located, Sink, StoreSpec, layers, open_recorder
from tracegym.core.errors import InputError
from tracegym.core.noun import Settings
from tracegym.core.protocols import Recorder
from tracegym.core.registry import registry
from tracegym.recorders.redaction import Redactor, redaction_by


class RedactionSettings(Settings):
    """Of every command that stores episodes."""

    redact: bool = Field(
        default=False, description="Keep keys, passwords and e-mail addresses out of the store."
    )
    redact_pattern: list[str] = Field(
        default=[], description="Also redact what this regular expression matches. May be repeated."
    )

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**values)
        if self.redact_pattern:
            Redactor(self.redact_pattern)  # a bad pattern is refused before a model is loaded

    @property
    def redacts(self) -> bool:
        return self.redact or bool(self.redact_pattern)

    def redactor(self) -> Redactor | None:
        return Redactor(self.redact_pattern) if self.redacts else None


def check_folder(folder: Path, names: Iterable[str] = (), flag: str = "--out") -> None:
    """The folder can be written or made, and holds none of `names`."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"Cannot write in {folder}: {nearest} is not a folder. Choose another {flag}.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write in {folder}: permission denied. Choose another {flag}.")
    for name in names:
        if (folder / name).exists():
            raise InputError(
                f"{folder / name} exists and would be replaced. Choose another {flag}, or remove it."
            )


def check_file(path: Path) -> None:
    """A JSON result can be written at the path. Only an earlier result, or an empty file, is replaced."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file, such as {path / 'eval.json'}.")
    if not path.exists():
        check_folder(path.parent)
    elif not os.access(path, os.W_OK):
        raise InputError(f"Cannot write {path}: permission denied. Choose another --out.")
    elif path.is_file() and path.stat().st_size and not is_result(path):
        raise InputError(f"{path} is not an earlier result, and would be replaced. Choose another --out.")


def is_result(path: Path) -> bool:
    try:
        return path.stat().st_size < 1 << 28 and "ci95" in json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def check_store(store: StoreSpec | None) -> None:
    """Refuse a file that is not a store now, before a model is loaded, and create nothing yet."""
    if isinstance(store, str | os.PathLike):
        path = Path(store).expanduser()
        if path.exists():
            with recording_to(store):
                pass
        else:
            check_folder(path.parent, flag="--store")


@contextmanager
def recording_to(
    store: StoreSpec | None,
    redactor: Redactor | None = None,
    within: Callable[[Recorder], Recorder] = lambda recorder: recorder,
) -> Iterator[Sink]:
    """A store that cannot be opened is an error here, since it was asked for before any work began.

    `within` wraps the store's recorder, and gets the runs once they are redacted.
    """
    with ExitStack() as stack:
        recorder = None if store is None else open_recorder(store)
        if recorder is not store and isinstance(recorder, Closable):
            stack.callback(recorder.close)
        stores = [] if recorder is None else [within(recorder)]
        sink = Sink(stores, redaction=redaction_by(redactor) if redactor else None)
        stack.callback(sink.flush)
        yield sink


def path_of(store: StoreSpec | None) -> Path | None:
    """The file of an SQLite or JSONL store. None for another recorder's."""
    if not isinstance(store, str | os.PathLike):
        own = [None, *layers(store)][-1]
        is_ours = type(own).__module__.startswith("tracegym.recorders.")
        return Path(own.path) if is_ours and isinstance(own, Located) else None
    name, colon, rest = (text := os.fspath(store)).partition(":")
    if colon and name in registry().entries("recorder"):
        return Path(rest).expanduser() if name in ("sqlite", "jsonl") else None
    return Path(text).expanduser()
