"""From one position's logits to a token."""

import random
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracegym.plugins.models.hf.constraints import forbidden

#: A draw finds its block of tokens first, so that no running sum covers the whole vocabulary.
_BLOCK = 256


class Distribution:
    def __init__(self, logprobs: Tensor, top_k: int | None, top_p: float | None) -> None:
        self._logprobs, self._top_k, self._top_p = logprobs, top_k, top_p
        self.logprobs: NDArray[np.float32] = logprobs.cpu().numpy()

    @cached_property
    def likeliest(self) -> int:
        return int(self.logprobs.argmax())

    def draw(self, stream: random.Random) -> int:
        """The token at which the running sum of chances passes a uniform number."""
        chances, order, totals = self._table
        point = totals[-1] * stream.random()
        block = _passing(totals, point)
        point -= totals[block - 1] if block else 0.0
        index = block * _BLOCK
        index += _passing(chances[index : index + _BLOCK].cumsum(dtype=np.float64), point)
        return index if order is None else int(order[index])

    @cached_property
    def _table(self) -> tuple[NDArray[np.float32], Tensor | None, NDArray[np.float64]]:
        chances, order = self._logprobs.exp(), None
        if self._top_k or (self._top_p is not None and self._top_p < 1):
            chances, order = chances.topk(min(self._top_k or len(chances), len(chances)))
            if self._top_p is not None:
                chances = chances[: int((chances.cumsum(0) < self._top_p * chances.sum()).sum()) + 1]
        values = chances.cpu().numpy()
        # In fp32 a running sum would swallow the rare tokens.
        blocks = np.add.reduceat(values, np.arange(0, len(values), _BLOCK))
        return values, order, blocks.cumsum(dtype=np.float64)


def _passing(totals: NDArray[np.float64], point: float) -> int:
    """The first total above the point. If rounding leaves none, the last one that added anything."""
    return int(min(totals.searchsorted(point, "right"), totals.searchsorted(totals[-1], "left")))


class Choices:
    """Rollouts that are still identical share the logits, and so the work of normalising them."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._known: dict[tuple[object, ...], Distribution] = {}

    def under(
        self, temperature: float, top_k: int | None, top_p: float | None, mask: bytes | None
    ) -> Distribution:
        if (key := (temperature, top_k, top_p, mask)) not in self._known:
            logits = self._logits.float()
            if temperature not in (0, 1):
                logits = logits / temperature
            if mask is not None:
                logits = logits.masked_fill(forbidden(mask, logits), -torch.inf)
            self._known[key] = Distribution(torch.log_softmax(logits, -1), top_k, top_p)
        return self._known[key]
