"""What a recipe is planned for: this machine, or a card that is named."""

import re
from dataclasses import dataclass

import torch

from tracegym.core.errors import InputError
from tracegym.core.registry import suggest
from tracegym.engine.linear import cpu_has_bf16, suits
from tracegym.engine.networks import best_device, compute_dtype
from tracegym.engine.resources import free_bytes

#: In GB of 10⁹ bytes, as they are sold. A card that counts in GiB has up to 7% more.
CARDS = {
    "T4": 16,
    "RTX4090": 24,
    "RTX3090": 24,
    "L4": 24,
    "A10": 24,
    "RTX5090": 32,
    "A100-40GB": 40,
    "L40S": 48,
    "A6000": 48,
    "H100": 80,
    "A100": 80,
    "H200": 141,
    "B200": 180,
    "B300": 270,
}
_WITHOUT_BF16 = {"T4"}


@dataclass(frozen=True)
class Device:
    name: str
    #: cuda, mps or cpu.
    kind: str
    #: Of one GPU, or of the machine if it has no CUDA.
    memory: int
    bf16: bool = True
    #: How many GPUs there are. None: as many as the recipe asks for.
    count: int | None = None
    #: The machine's own memory, if it is known.
    host: int | None = None
    #: Whether frozen layers take the CPU's fast paths.
    fused: bool = False


def this_machine() -> Device:
    """With the memory that is free now."""
    device, host = best_device(), free_bytes(torch.device("cpu"))
    if device.type == "cuda":
        count = torch.cuda.device_count()
        memory = min(free_bytes(torch.device("cuda", index)) for index in range(count))
        bf16 = compute_dtype(device) == torch.bfloat16
        return Device(torch.cuda.get_device_name(), "cuda", memory, bf16, count, host)
    on_cpu = device.type == "cpu"
    name = f"this machine's {device.type.upper()}"
    return Device(
        name, device.type, host, on_cpu and cpu_has_bf16(), 0, host, on_cpu and suits(torch.ones(1))
    )


def named(text: str) -> Device:
    """A card or a size, perhaps after a count: H100, 24GB, 8xH200."""
    counted = re.fullmatch(r"\s*(\d{1,4})\s*[xX]\s*(.+)", text)
    count, name = (int(counted[1]), counted[2]) if counted else (None, text)
    key = _plain(name)
    if count != 0:
        size = re.fullmatch(r"(\d{1,5}(?:\.\d+)?)\s*(GB?|GIB)", name.strip().upper())
        if size and float(size[1]):
            unit, each = ("GiB", 1 << 30) if size[2] == "GIB" else ("GB", 10**9)
            return Device(f"{size[1]}{unit}", "cuda", int(float(size[1]) * each), count=count)
        for card, gigabytes in CARDS.items():
            if key in (_plain(card), _plain(f"{card}{gigabytes}GB")):
                return Device(card, "cuda", gigabytes * 10**9, card not in _WITHOUT_BF16, count)
    raise InputError(
        f"There is no GPU {text!r}.{suggest(key, list(CARDS))} Give a size such as 24GB, or one of "
        f"{', '.join(CARDS)}. A count may come first, as in 4xH100."
    )


def _plain(name: str) -> str:
    return re.sub(r"NVIDIA|GEFORCE|TESLA|RTX|[\s_-]", "", name.upper())
