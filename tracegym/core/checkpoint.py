"""A checkpoint folder, and what it says of itself in `tracegym.json`."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import SerializerFunctionWrapHandler, ValidationError, model_serializer

from tracegym.core.errors import InputError
from tracegym.core.noun import Noun
from tracegym.core.readers.text import json_encoding
from tracegym.core.system.files import write_whole

FILE = "tracegym.json"
_VERSION = 1


class Stage(Noun):
    """One round of training."""

    name: str
    settings: dict[str, Any]
    #: Counts, and a SHA-256 of what was trained on.
    data: dict[str, Any]
    #: The metrics of each update.
    history: list[dict[str, float]]


class Checkpoint(Noun):
    version: int = _VERSION
    base_model: str
    recipe: list[Stage] = []
    evaluation: dict[str, Any] | None = None
    #: The evolved prompt. `collect` and `eval` give it to the agent in place of the benchmark's.
    system_prompt: str | None = None

    @model_serializer(mode="wrap")
    def _without_an_absent_prompt(self, usual: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So that a release which knows no such key still reads the file."""
        return {key: value for key, value in usual(self).items() if (key, value) != ("system_prompt", None)}

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Self:
        path = Path(folder) / FILE
        try:
            checkpoint = cls.model_validate_json((data := path.read_bytes()).decode(json_encoding(data[:4])))
        except ValidationError as error:
            fault = error.errors()[0]
            cause = " ".join([*map(str, fault["loc"]), fault["msg"]])
        except (OSError, UnicodeError) as error:
            cause = str(error)
        else:
            if checkpoint.version <= _VERSION:
                return checkpoint
            cause = f"its version is {checkpoint.version}"
        raise InputError(
            f"Cannot read {path}: {cause}. Upgrade tracegym if a newer one wrote it, or restore it."
        )

    def write(self, folder: Path) -> None:
        write_whole(folder / FILE, self.model_dump_json(indent=2) + "\n")


def locate_model(name: str) -> str:
    """A model's folder or Hugging Face id. A wrong path is refused here, before torch is imported."""
    folder = Path(name).expanduser()
    if folder.exists() and not (folder / "config.json").is_file():
        nested = folder / "checkpoint"
        remedy = (
            f"Did you mean {nested}?" if (nested / "config.json").is_file() else "Give a checkpoint folder."
        )
        raise InputError(f"{name} is not a model: it has no config.json. {remedy}")
    if not folder.exists() and (name.startswith((".", "~")) or folder.is_absolute() or len(folder.parts) > 2):
        raise InputError(f"There is no model folder {name}. Check the path.")
    return str(folder) if folder.exists() else name
