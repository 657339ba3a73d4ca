"""Loads a network and its tokenizer onto the best device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from tracegym.core.errors import InputError


def best_device() -> torch.device:
    """CUDA, MPS or CPU, unless TRACEGYM_DEVICE names one."""
    if name := os.environ.get("TRACEGYM_DEVICE"):
        try:
            return torch.empty(0, device=name).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"TRACEGYM_DEVICE={name} cannot be used: {error}. Unset it.") from error
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    """bf16 on a CUDA GPU that has it, otherwise fp32."""
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast else torch.float32


@contextmanager
def without_bars() -> Iterator[None]:
    """Hide transformers' bars for reading and writing weights, which would break into ours."""
    previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def load_weights(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """The network and tokenizer of a Hugging Face id or folder. Code that comes with a model is never run."""
    folder = Path(name).expanduser()
    if folder.exists() and not (folder / "config.json").is_file():
        nested = folder / "checkpoint"
        remedy = (
            f"Did you mean {nested}?" if (nested / "config.json").is_file() else "Give a checkpoint folder."
        )
        raise InputError(f"{name} is not a model: it has no config.json. {remedy}")
    if not folder.exists() and (name.startswith((".", "~")) or folder.is_absolute() or len(folder.parts) > 2):
        raise InputError(f"There is no model folder {name}. Check the path.")
    source = str(folder) if folder.exists() else name
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        with without_bars():
            network = AutoModelForCausalLM.from_pretrained(
                source, config=config, dtype=dtype, trust_remote_code=False
            )
    except Exception as error:  # the hub client, tokenizers and safetensors each have errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the model {name}: {cause} Give the id of a language model on huggingface.co, "
            "a checkpoint folder, or another backend such as litellm:NAME."
        ) from error
    return network.to(device).eval(), tokenizer
