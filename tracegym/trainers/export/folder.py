"""The files of a checkpoint folder, read and copied without torch."""

import json
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tracegym.core.errors import InputError

_CONFIGS = ("config.json", "adapter_config.json")
_PATTERNS = (
    *("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template.*", "additional_chat_templates", "LICENSE*", "NOTICE*"),
)
#: transformers notes in configs where their files came from, and needs none of that to load them.
_ORIGIN = re.compile(r"(?:^|_)(?:path|file|dir|folder)$")


@contextmanager
def staging(folder: Path, *, replace: bool = False, shared: bool = False) -> Iterator[Path]:
    """Yields the folder to write in. A failure leaves nothing behind, not even a new `folder`.

    What is new is its owner's alone, unless it is `shared`. What is replaced keeps its mode.
    """
    mode = 0o777 if shared else 0o700
    made = [each for each in (folder, *folder.absolute().parents) if not each.exists()]
    folder.mkdir(mode, parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as scratch:
            (staged := Path(scratch, "files")).mkdir(mode)
            yield staged
            _set_modes(staged, folder)
            # The config goes last: until it is there, nothing takes the folder for a model.
            paths = sorted(staged.iterdir(), key=lambda path: path.name in _CONFIGS)
            for path in () if replace else paths:
                if (folder / path.name).exists():
                    raise InputError(
                        f"{folder / path.name} exists and would be replaced. Choose another --out."
                    )
            for path in paths:
                path.replace(folder / path.name)
    except BaseException:
        with suppress(OSError):
            for each in made:
                each.rmdir()
        raise


def _set_modes(staged: Path, folder: Path) -> None:
    """Libraries choose their own. That of `staged` shows what the umask allows, without changing it."""
    allowed = stat.S_IMODE(staged.stat().st_mode)
    for path in staged.rglob("*"):
        old, usual = folder / path.relative_to(staged), allowed if path.is_dir() else allowed & 0o666
        with suppress(OSError):  # some file systems have no modes
            path.chmod(old.stat().st_mode if old.exists() else usual)


def files_of(folder: Path) -> list[Path]:
    """Only the model's own: a store or a log that was put beside them is not for publishing."""
    return sorted({path for pattern in _PATTERNS for path in folder.glob(pattern)})


def copy_files(folder: Path, out: Path, *, weights: bool = True) -> None:
    for path in files_of(folder):
        if path.is_dir():
            shutil.copytree(path, out / path.name)
        elif weights or not path.name.startswith(("model", "config")):
            copy_file(path, out / path.name)


def copy_file(path: Path, copy: Path) -> None:
    """A config loses its paths. One that has none stays the same to the byte, and so does its hash."""
    shutil.copyfile(path, copy)
    if path.name.endswith("config.json"):
        with suppress(ValueError):  # whoever loads it will say that it is damaged
            text = path.read_bytes()
            if (clean := json.loads(text, object_hook=_without_paths)) != json.loads(text):
                copy.write_text(json.dumps(clean, indent=2) + "\n", encoding="utf-8")


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in fields.items() if not (isinstance(each, str) and _ORIGIN.search(key))}


def weights_of(folder: Path) -> list[Path]:
    """Raises InputError if one is missing or cut off, as after a copy that did not finish."""
    path, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    try:
        paths = [path]
        if not path.exists() and (path := index).exists():
            names = json.loads(index.read_bytes())["weight_map"].values()
            paths = sorted({folder / Path(name).name for name in names})
        for path in paths:
            with path.open("rb") as file:
                size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, size, 100 << 20)))
            if 8 + length + max(each.get("data_offsets", [0])[-1] for each in header.values()) != size:
                raise ValueError("it is cut off")
    except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is cut off or damaged"
        raise InputError(
            f"Cannot read the weights in {folder}: {cause}. Copy the checkpoint again."
        ) from error
    return paths


def template_of(folder: Path) -> str:
    path = folder / "chat_template.jinja"
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
