"""Reads a benchmark's checkout without its solutions, and runs its own scripts in a sandbox."""

import hashlib
import io
import json
import os
import re
import shlex
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tracegym.core.errors import InputError
from tracegym.core.readers.text import decode, read_bytes
from tracegym.plugins.sandboxes.supervised import SupervisedSandbox

MAX_TEXT = 8 << 20
MAX_BYTES = 512 << 20
MAX_FILES = 50_000
_SOLUTION = re.compile(r"(official_)?(solutions?|write-?ups?)(\.\w+)?", re.IGNORECASE)
_POINTER = b"version https://git-lfs.github.com/spec/"
SECONDS = 120
#: Scripts install what their author's solution needs. With no network, those steps are passed over.
_OFFLINE = """pip() { :; }; pip3() { :; }; apt() { :; }; apt-get() { :; }; sudo() { "$@"; }
docker() { echo "docker: a task's script is not given Docker" >&2; return 1; }
export -f pip pip3 apt apt-get sudo docker; export PIP_NO_INDEX=1
"""
#: Few scripts stop at a failed step, and the task would then lack a file.
_FAILED = re.compile(r"^(?:cp|mv|unzip|tar|docker): .*|^.*\S: command not found$", re.MULTILINE)
_PACK = "find . -xtype f -print0 | tar --null --dereference --hard-dereference -cf - -T -"


class Record(BaseModel):
    """The fields that tracegym uses of a record that has others."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)


R = TypeVar("R", bound=Record)


def read_text(path: Path) -> str:
    return decode(str(path), read_bytes(path, MAX_TEXT, "Restore it with git.")).text


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, problem = getattr(error, "lineno", 1), getattr(error, "msg", "a value is too large")
        raise InputError(f"{path}, line {line}: not JSON ({problem}). Restore it with git.") from None


def parse(model: type[R], value: Any, where: str) -> R:
    if not isinstance(value, dict):
        raise InputError(f"{where}: it should be an object with {', '.join(model.model_fields)}.")
    try:
        return model.model_validate({key: each for key, each in value.items() if each is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        field = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in fault["loc"])
        raise InputError(f"{where}, {field[1:]}: {fault['msg']}. Restore it with git.") from None


def is_solution(name: PurePath) -> bool:
    """By a path inside a task's folder."""
    return name.parts[0].lower() == "metadata" or any(map(_SOLUTION.fullmatch, name.parts))


def task_files(folder: Path) -> dict[str, bytes]:
    """The files that a sandbox may have. A link counts only if it leads to such a file."""
    root, files, size = folder.resolve(), dict[str, bytes](), 0
    try:
        for name in _walk(root):
            path = Path(os.path.realpath(root / name))
            if not path.is_relative_to(root) or not path.is_file():
                continue
            if is_solution(name) or is_solution(path.relative_to(root)) or ".git" in name.parts[:1]:
                continue
            if (size := size + path.stat().st_size) > MAX_BYTES or len(files) >= MAX_FILES:
                raise InputError(f"{folder} holds more than {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files.")
            files[name.as_posix()] = path.read_bytes()
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
    return files


def refuse_pointers(files: dict[str, bytes]) -> None:
    for name, content in files.items():
        if content.startswith(_POINTER):
            raise InputError(f"Its file {name} was not downloaded. Run `git lfs pull` in the checkout.")


def digest(folder: Path | None, texts: Sequence[str]) -> str:
    """A hash of the texts and of all in the folder, wherever it is kept."""
    total = hashlib.sha256(ascii(list(texts)).encode())
    for name in _walk(folder) if folder else ():
        path = Path(folder or "", name)
        total.update(ascii(name.as_posix()).encode())
        if path.is_symlink():
            total.update(os.fsencode(path.readlink()))
        elif path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:16]


def _walk(root: Path) -> Iterator[PurePath]:
    """Links to folders are not followed."""
    for folder, folders, names in os.walk(root):
        folders.sort()
        yield from (PurePath(folder, name).relative_to(root) for name in sorted(names))


def staged(
    kind: type[SupervisedSandbox], files: Mapping[str, bytes], command: str, folder: str, what: str
) -> dict[str, bytes]:
    """What `command` leaves in `folder`, without solutions. `what` names the script in an error."""
    with closing(kind(files, seconds=SECONDS, disk=MAX_BYTES)) as sandbox:
        result = sandbox.run(f"{_OFFLINE}mkdir -p {shlex.quote(folder)}; bash -c {shlex.quote(command)}")
        if not (failed := _FAILED.search(result.stderr)) and not result.exit_code:
            packed, result = sandbox.run_binary(f"cd {shlex.quote(folder)} && {_PACK}", MAX_BYTES)
    if failed or result.exit_code:
        said = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.exit_code}"
        cause = (failed[0] if failed else said)[:200].rstrip(".")
        remedy = " Install that program." if cause.endswith("command not found") else ""
        raise InputError(f"{what} failed in the sandbox: {cause}.{remedy}")
    made = {}
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        for entry in tar:
            name = PurePosixPath(entry.name)
            if entry.isfile() and not is_solution(name) and (content := tar.extractfile(entry)):
                made[str(name)] = content.read()
    return made
