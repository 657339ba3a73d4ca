"""Advances a left-padded batch with transformers' own cache, for architectures that cannot branch."""

import inspect
from typing import Any

import torch

from tracegym.engine.sampler.generation import Generation, sample

MAX_ROWS = 16


class PaddedDecoder:
    """A batch keeps its rows until all are finished. Later requests wait for the next one."""

    def __init__(self, network: Any, capacity: int) -> None:
        self._network, self._capacity = network, capacity
        self._rows: list[Generation] = []
        self._mask = torch.empty(0)
        self._state: dict[str, Any] = {}
        self._accepted = inspect.signature(network.forward).parameters

    def advance(self, waiting: list[Generation]) -> int:
        device = self._network.device
        if any(row.active for row in self._rows):
            ids = torch.tensor([row.tokens[-1:] for row in self._rows], device=device)
            self._mask = torch.cat([self._mask, torch.ones_like(ids)], 1)
        else:
            width = max(len(row.tokens) for row in waiting[:MAX_ROWS])
            self._rows, self._state = waiting[: max(1, min(MAX_ROWS, self._capacity // width))], {}
            ids = torch.tensor(
                [[0] * (width - len(row.tokens)) + row.tokens for row in self._rows], device=device
            )
            lengths = torch.tensor([[len(row.tokens)] for row in self._rows], device=device)
            self._mask = (torch.arange(width, device=device) >= width - lengths).long()
        optional = {
            "position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            "logits_to_keep": 1,
        }
        output = self._network(
            input_ids=ids,
            attention_mask=self._mask,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._accepted},
            **self._state,
        )
        # The cache's name depends on the architecture.
        self._state = {
            name: value for name, value in output.items() if name != "logits" and name in self._accepted
        }
        if not self._state:
            raise RuntimeError(f"{type(self._network).__name__} returns no cache to continue from")
        sample(output.logits[:, -1], [(row, at) for at, row in enumerate(self._rows) if row.active])
        return ids.numel()
