"""Finds a trace file of either kind, and opens the sidecar files that lie beside it."""

import os
from contextlib import suppress
from io import FileIO
from pathlib import Path

from tracegym.core.errors import InputError
from tracegym.core.system.files import make_folder, owner_only


def locate(path: str | os.PathLike[str], *, create: bool) -> Path:
    """The real path of a trace file of either kind. With `create`, its folder is made."""
    try:
        real = Path(os.path.realpath(Path(path).expanduser()))
        if real.is_dir():
            raise InputError(f"{real} is a folder. Give a file, such as {real / 'traces.db'}.")
        if real.exists():
            if not real.is_file():
                raise InputError(f"{path} is a device or a pipe. Give an ordinary file.")
        elif create:
            make_folder(real.parent)
        else:
            raise InputError(f"There is no store at {real}. Check the path, or record some runs there first.")
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} cannot be used: {error}. Give a path that you can use.") from error
    return real


def writable(path: Path) -> bool:
    return os.access(path.parent, os.W_OK) and (os.access(path, os.W_OK) or not path.exists())


def open_sidecar(store: Path, path: Path, mode: str) -> FileIO:
    """Open a file that belongs to a store. It is for whoever the store is for, as SQLite's own files are."""
    file = FileIO(path, mode, opener=owner_only)
    with suppress(OSError):  # the file is someone else's, or the store has gone
        path.chmod(store.stat().st_mode & 0o666 | 0o600)
    return file
