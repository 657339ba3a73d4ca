"""Makes files and folders for their owner alone, and so that nobody ever finds half of a file."""

import os
from pathlib import Path

from tracegym.core.hashing import derive_seed


def owner_only(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener` for `open`. A file that exists keeps its mode."""
    return os.open(path, flags, 0o600)


def make_folder(path: Path) -> None:
    """With those above it. A folder that exists keeps its mode."""
    for folder in (*(each for each in reversed(path.parents) if not each.exists()), path):
        folder.mkdir(mode=0o700, exist_ok=True)


def write_whole(path: Path, text: str) -> None:
    """A kill leaves the old file or the new one. What cannot be replaced, as a link, is written to."""
    if path.is_symlink() or (path.exists() and not (path.is_file() and os.access(path.parent, os.W_OK))):
        with open(path, "w", encoding="utf-8", opener=owner_only) as file:
            file.write(text)
        return
    draft = path.with_name(f".{os.getpid()}-{derive_seed(path.name)}.new")
    try:
        with open(draft, "w", encoding="utf-8", opener=owner_only) as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
