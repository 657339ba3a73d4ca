"""Checks, before long work starts, that its results can be written and will replace nothing."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from tracegym.core.errors import InputError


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
