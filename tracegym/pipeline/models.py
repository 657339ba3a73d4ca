"""What the stages need to know of a model before they load it."""

import os
from pathlib import Path

from tracegym.core.benchmark import Benchmark
from tracegym.core.checkpoint import FILE, Checkpoint
from tracegym.core.errors import InputError
from tracegym.core.protocols import Model
from tracegym.core.registry import registry
from tracegym.core.specs import ModelSpec, full_model_spec, open_model
from tracegym.evaluation.provenance import hub_revision

Location = str | os.PathLike[str]


def hf_name(model: ModelSpec) -> str | None:
    full = full_model_spec(model) if isinstance(model, str | os.PathLike) else ""
    return full.removeprefix("hf:") if full.startswith("hf:") else None


def local_folder(name: str | None) -> Path | None:
    return folder if name and (folder := Path(name).expanduser()).is_dir() else None


def trainable_name(model: Location) -> str:
    """The id or folder of an `hf:` model. Any other is refused."""
    backend, _, name = full_model_spec(model).partition(":")
    if backend != "hf":
        raise InputError(f"{model} has no weights to train here. Give a Hugging Face id or folder.")
    return name


def checkpoint_of(name: str) -> Checkpoint:
    """What a model has been through. A base model has been through nothing."""
    folder = Path(name).expanduser()
    return Checkpoint.read(folder) if (folder / FILE).exists() else Checkpoint(base_model=name)


def check_model(spec: ModelSpec, benchmark: Benchmark | None = None) -> Model | None:
    """Refuse a model that is not there long before it is needed. Opens it, unless that loads weights."""
    if (name := hf_name(spec)) is None:
        return open_model(spec, benchmark)
    if not local_folder(name):
        registry().load("model", "hf")  # names the extra to install
        from huggingface_hub import hf_hub_download

        try:
            if not hub_revision(name):
                hf_hub_download(name, "config.json")
        except Exception as error:  # the hub's client has many errors
            raise InputError(
                f"Cannot find the model {name} here or on huggingface.co ({type(error).__name__}). "
                "Check its spelling, and that you are logged in if it is gated or private. "
                f"A hosted model is written as litellm:{name}."
            ) from error
    return None
