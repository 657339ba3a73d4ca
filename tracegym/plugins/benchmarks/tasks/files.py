"""A task's files: written in the task file, or kept in its folder."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tracegym.core.errors import InfraError, InputError
from tracegym.plugins.benchmarks.tasks.records import Record, items_of
from tracegym.plugins.sandboxes.contents import checked_files

MAX_BYTES = 256 << 20
MAX_FILES = 10_000
_FORMS = "give paths beside the task file, lines of `name: text`, or `name` with `content` or `path`."
#: What file managers leave in a folder. They would change its task's hash from one machine to the next.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", ".git")


@dataclass(frozen=True)
class File:
    """One on disk is read again for each episode, so that a large set of tasks needs little memory."""

    source: bytes | Path
    size: int
    sha256: str

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        with self.source.open("rb") as file:
            data = file.read(self.size + 1)
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise InfraError(f"{self.source} has changed since the tasks were read. Run the command again.")
        return data


class Folder:
    """Nothing outside the task file's folder can be named, since task files are passed around."""

    def __init__(self, task_file: str) -> None:
        self._task_file = Path(task_file).expanduser()
        self._root = self._task_file.parent.resolve()
        self._known: dict[Path, File] = {}

    def files_of(self, record: Record) -> dict[str, File]:
        """By their names in the sandbox."""
        found: dict[str, File] = {}
        total = 0
        try:
            for name, source in self._sources(record):
                total += len(source) if isinstance(source, bytes) else source.stat().st_size
                if total > MAX_BYTES or len(found) >= MAX_FILES:
                    raise ValueError(f"they pass {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files. Give fewer.")
                if found.setdefault(name, file := self._file(source)).sha256 != file.sha256:
                    raise ValueError(f"two files are named {name!r}. Rename one.")
            checked_files(dict.fromkeys(found, b""))
        except OSError as error:
            raise record.fault("files", f"{error.filename} cannot be read: {error.strerror}.") from error
        except (InputError, ValueError, RuntimeError) as error:  # the last is a loop of links
            raise record.fault("files", str(error)) from error
        return dict(sorted(found.items()))

    def _sources(self, record: Record) -> Iterator[tuple[str, bytes | Path]]:
        whole = record.values.get("files")
        one = isinstance(whole, str) and os.path.lexists(self._root / whole)  # its name may have a comma
        for item in [whole] if one else items_of(record, "files", "\n|;,"):
            if isinstance(item, str):
                yield from self._on_disk(item, item)
            elif not isinstance(item, dict):
                raise ValueError(_FORMS)
            elif item.keys() in ({"name", "content"}, {"path", "content"}):
                yield _relative(item.get("name", item.get("path"))), _content(item["content"])
            elif item.keys() in ({"path"}, {"name", "path"}):
                yield from self._on_disk(item.get("name", item["path"]), item["path"])
            elif item.keys() & {"name", "path", "content"}:  # one of those, misspelt
                raise ValueError(
                    f"an item has {', '.join(item)[:200]}. Give `name` with `content` or `path`."
                )
            else:
                yield from (self._inline(name, text) for name, text in item.items())

    def _inline(self, name: str, text: Any) -> tuple[str, bytes]:
        content = _content(text)
        if content and b"\n" not in content and os.path.isfile(self._root / text):  # noqa: PTH113 - never raises
            raise ValueError(
                f"the text of {name!r} is the path of a file. For that file, write a list item "
                f"{{name: {name}, path: {text}}}; for this text, `content` in place of `path`."
            )
        return _relative(name), content

    def _on_disk(self, name: Any, path: Any) -> Iterator[tuple[str, Path]]:
        top, inside = self._root / _relative(path, folder=True), _relative(name, folder=True)
        if not top.exists():
            raise ValueError(
                f"there is no {path[:200]!r} in {self._root}. Paths start at the task file's folder."
            )
        each = None
        for each in self._below(top):
            yield _relative(str(inside / each.relative_to(top))), each
        if each is None:
            raise ValueError(f"the folder {path[:200]!r} has no file. Put the task's files in it.")

    def _below(self, path: Path) -> Iterator[Path]:
        shown = str(path.relative_to(self._root))
        if not path.resolve().is_relative_to(self._root):
            raise ValueError(f"{shown!r} is a link that leads out of the task file's folder. Copy it there.")
        if path.is_dir() and not path.is_symlink():
            for each in sorted(path.iterdir()):
                yield from () if each.name in _LITTER else self._below(each)
        elif not path.is_file():
            raise ValueError(f"{shown!r} is not a plain file or folder. Copy what it stands for there.")
        elif path.samefile(self._task_file):
            raise ValueError(f"{shown!r} is the task file, which has the answers. Name the other files.")
        else:
            yield path

    def _file(self, source: bytes | Path) -> File:
        if isinstance(source, bytes):
            return File(source, len(source), hashlib.sha256(source).hexdigest())
        if source not in self._known:
            with source.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            self._known[source] = File(source, source.stat().st_size, digest)
        return self._known[source]


def _content(text: Any) -> bytes:
    if not isinstance(text, str | None):
        raise ValueError("a file's content should be text. In YAML, write `name: |` and indent it below.")
    return (text or "").encode()


def _relative(name: Any, folder: bool = False) -> str:
    if not isinstance(name, str):
        raise ValueError(_FORMS)
    path = PurePosixPath(name.strip().replace("\\", "/"))
    if re.match(r"/|~/|[A-Za-z]:/", str(path)) or ".." in path.parts:
        raise ValueError(
            f"{name[:200]!r} is outside the task's folder. Move it there, and give its path from there."
        )
    too_long = any(len(part.encode()) > 255 for part in path.parts)
    if not (name.strip() and (path.parts or folder)) or too_long or re.search(r"[\x00-\x1f]", str(path)):
        raise ValueError(f"{name[:60]!r} cannot be a file's name. Rename it.")
    return str(path)
