"""Rounds weights to bf16 without losing what training has added to them."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tracegym.core.checkpoint import FILE


def stochastic_round(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """From fp32 to bf16, up or down by chance in proportion, and the same way each time on any device.

    An update is often below a weight's last bit, and rounding to the nearest would lose it.
    """
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16):
        return weight.to(dtype)
    dither, result = _dither(weight.device), weight.new_empty(weight.shape, dtype=dtype)
    sources = weight.detach().contiguous().view(torch.int32).flatten().split(len(dither))
    for source, target in zip(sources, result.view(-1).split(len(dither)), strict=True):
        target.copy_((source + dither[: len(source)]).bitwise_and_(-1 << 16).view(torch.float32))
    return result


def needs_rounding(name: str, dtype: torch.dtype) -> bool:
    """Whether it is a checkpoint of ours, which is in fp32, and is to be held in bf16."""
    return dtype == torch.bfloat16 and (Path(name).expanduser() / FILE).is_file()


def kept_in_fp32(network: Any) -> Callable[[str], bool]:
    """Tells by its name whether a tensor is spared rounding: a buffer, or one that the architecture names.

    Some mixtures of experts name their router, since rounding would change the experts that it picks.
    """
    parts = getattr(network, "_keep_in_fp32_modules_strict", None) or ()
    buffers = {name for name, _ in network.named_buffers()}
    return lambda name: name in buffers or any(part in name for part in parts)


@cache
def _dither(device: torch.device) -> Tensor:
    """Its length is prime, so that it never lines up with the rows of a matrix."""
    noise = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, (4_194_301,), dtype=torch.int32, generator=noise, device="cpu").to(device)
