"""The processes that train together, and how the first gives orders to the others."""

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
import torch.distributed as dist

from tracegym.core.errors import InputError
from tracegym.engine.networks import best_device

#: How long a rank waits for the others within an update.
PATIENCE = timedelta(minutes=30)
#: Between orders, rank 0 may spend days on episodes.
_IDLE = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    #: On the processor, so that a rank which waits for an order does not spin on its GPU.
    control: Any

    @classmethod
    def joined(cls, device: torch.device) -> Self:
        """Once torch's default group is made."""
        control = dist.new_group(backend="gloo", timeout=_IDLE)
        return cls(dist.get_rank(), dist.get_world_size(), device, control)

    def order(self, *words: Any) -> tuple[Any, ...]:
        """Rank 0's words, on every rank."""
        box = [words]
        dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def scatter(self, shares: list[Any] | None) -> Any:
        """Rank 0 gives a share for each rank, and each gets its own."""
        box = [None]
        dist.scatter_object_list(box, shares, src=0, group=self.control)
        return box[0]

    def gather(self, mine: Any) -> list[Any]:
        """Every rank's value on rank 0, and nothing on the others."""
        found: list[Any] = [] if self.rank else [None] * self.size
        dist.gather_object(mine, found or None, dst=0, group=self.control)
        return found


@cache
def launched_ranks() -> Ranks:
    """The processes of `accelerate launch` or `torchrun`."""
    from accelerate import PartialState

    for name in ("fsdp", "deepspeed"):
        # With these, transformers would leave the weights unread on some ranks.
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise InputError(
                f"Launch without --use_{name}, and without {name} in accelerate's config. "
                "To share the weights out, give tracegym --parallel fsdp, or `parallel: fsdp` in a recipe."
            )
    state = PartialState(cpu=best_device().type != "cuda", timeout=PATIENCE)
    return Ranks.joined(state.device if state.device.type == "cuda" else torch.device("cpu"))
