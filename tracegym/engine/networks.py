"""Loads a network and its tokenizer onto the best device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from tracegym.core.checkpoint import locate_model
from tracegym.core.errors import InputError
from tracegym.engine.resources import release_resources
from tracegym.engine.rounding import kept_in_fp32, needs_rounding, stochastic_round


def best_device() -> torch.device:
    """CUDA, MPS or CPU, unless TRACEGYM_DEVICE names one."""
    if name := os.environ.get("TRACEGYM_DEVICE"):
        if name not in ("cuda", "mps", "cpu"):
            raise InputError(
                f"TRACEGYM_DEVICE is {name}. Give cuda, mps or cpu; CUDA_VISIBLE_DEVICES chooses among GPUs."
            )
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


def empty_network(config: Any) -> Any:
    """The architecture on the meta device, where it has shapes and takes no memory."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def load_weights(name: str, device: torch.device, dtype: torch.dtype, **options: Any) -> tuple[Any, Any]:
    """The network and tokenizer of a Hugging Face id or folder. No code is fetched, or run from the model."""
    source = locate_model(name)
    release_resources()  # of an earlier network
    rounding = needs_rounding(name, dtype) and "quantization_config" not in options
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        with without_bars():
            network = AutoModelForCausalLM.from_pretrained(
                source,
                config=config,
                dtype=torch.float32 if rounding else dtype,
                trust_remote_code=False,
                use_kernels=False,  # on a GPU, transformers would fetch them from the hub
                **options,
            )
    except Exception as error:  # the hub client, tokenizers and safetensors each have errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the model {name}. Check its spelling: give the id of a language model on "
            f"huggingface.co, a checkpoint folder, or a backend such as litellm:NAME. The cause: {cause}"
        ) from error
    if rounding:
        spared = kept_in_fp32(network)
        for key, weight in network.named_parameters():
            if not spared(key):
                weight.data = stochastic_round(weight.to(device), dtype)
    return network.to(device).eval(), tokenizer
