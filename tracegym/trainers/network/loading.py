"""Loads a network for training, in the types that its settings and device call for."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from transformers import BitsAndBytesConfig

from tracegym.core.errors import InputError, TracegymError
from tracegym.core.settings import TrainSettings
from tracegym.engine.linear import cpu_has_bf16
from tracegym.engine.networks import compute_dtype, load_weights
from tracegym.engine.sampler.model import HFModel


class Types(NamedTuple):
    compute: torch.dtype
    #: Of the network's own weights. LoRA's are always fp32.
    kept: torch.dtype


def types_for(settings: TrainSettings, device: torch.device) -> Types:
    on_cpu = device.type == "cpu"
    fastest = torch.bfloat16 if on_cpu and cpu_has_bf16() else compute_dtype(device)
    dtype = {"auto": fastest, "fp32": torch.float32, "bf16": torch.bfloat16}[settings.precision]
    # Weights that are trained stay in fp32: bf16 would round small updates away. On CPU all do.
    return Types(dtype, dtype if settings.lora_rank and not on_cpu else torch.float32)


def load_model(name: str, settings: TrainSettings, device: torch.device, types: Types) -> HFModel:
    options = _four_bits(device, types.compute) if settings.qlora else {}
    network, tokenizer = load_weights(name, device, types.kept, **options)
    for module in network.modules():
        # bitsandbytes would repack a layer that has sampled, in a form that has no gradient.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
    cpu_dtype = types.compute if cpu_has_bf16() else torch.float32
    return HFModel(network, tokenizer, f"hf:{name}", cpu_dtype=cpu_dtype)


@contextmanager
def within_memory() -> Iterator[None]:
    """Gives a full GPU a message and a remedy, in place of a traceback."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = ". ".join(str(error).split(". ")[:2]).rstrip(".")
        raise TracegymError(
            f"Training ran out of memory ({cause}). `tracegym plan` says what to change so that it fits."
        ) from error


def import_bitsandbytes() -> bool:
    """Call it before PEFT imports it: on some processors it would fetch code from huggingface.co.

    False if it is not installed.
    """
    if not find_spec("bitsandbytes"):
        return False
    if "bitsandbytes" not in sys.modules:
        modules: dict[str, object] = sys.modules  # type: ignore[assignment]
        logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
        with ExitStack() as undo:
            undo.callback(logger.setLevel, logger.level)
            if "kernels" in modules:
                undo.callback(modules.update, kernels=modules["kernels"])
            undo.callback(modules.pop, "kernels")
            logger.setLevel(logging.ERROR)
            modules["kernels"] = None  # it then does without
            import_module("bitsandbytes")
    return True


def _four_bits(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    if not import_bitsandbytes():
        raise InputError('qlora needs bitsandbytes. In tracegym\'s checkout, run: pip install ".[qlora]"')
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}
