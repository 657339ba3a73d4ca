"""Attention over a prefix tree: each token sees its ancestors. The sampler and the trainers share it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from tracegym.engine.tree import flash
from tracegym.engine.tree.blocks import Blocks
from tracegym.engine.tree.cache import CacheView
from tracegym.engine.tree.chunks import Chunks
from tracegym.engine.tree.spans import Path, joined

#: What computes attention. With cudnn, FlashAttention still does all but the long trunks.
Kernel = Literal["blocks", "flash", "cudnn"]


class Attention(Protocol):
    """Of a row's tokens. Tensors are [tokens, heads, size], and `known` has each node's key and value."""

    def forward(self, query: Tensor, known: Tensor, scale: float) -> tuple[Tensor, Tensor | None]:
        """The output, and the log of the softmax's denominator if `backward` needs it."""

    def backward(self, *tensors: Any, scale: float) -> tuple[Tensor, Tensor]:
        """From the output's gradient, both inputs and both results, to the inputs' gradients."""


class TreeLayout:
    """Which nodes each token of a row sees. Spans that share much of their path should be neighbours.

    Without a cache, the row is the whole tree, in the order of its nodes.
    """

    def __init__(
        self,
        spans: Iterable[tuple[Sequence[int] | Path, int]],
        device: torch.device,
        kernel: Kernel = "blocks",
        cache: CacheView | None = None,
    ) -> None:
        self.spans, self.cache, self._device, self._kernel = joined(spans), cache, device, kernel
        #: The window that each attention layer has asked for, and how many recurrent layers have asked.
        self.windows: list[int | None] = []
        self.recurrences = 0
        self._attentions: dict[tuple[int | None, bool], Attention] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
        self.windows.append(window)
        size = key.shape[3]
        # One row for each node, so that keys and values are gathered in one copy.
        known = torch.cat([key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)], 2)
        if self.cache is not None:
            known = self.cache.keys(layer, known)
        attention = self.attention(window, size == value.shape[3] <= flash.MAX_HEAD and not size % 8)
        given = query[0].transpose(0, 1).to(value.dtype), known, scale or size**-0.5
        with torch.autocast(self._device.type, enabled=False):
            if not torch.is_grad_enabled():
                return attention.forward(*given)[0][None]
            output: Tensor = _Attend.apply(*given, attention)  # type: ignore[no-untyped-call]
        return output[None]

    def attention(self, window: int | None = None, usual_heads: bool = True) -> Attention:
        if (key := (window, usual_heads)) not in self._attentions:
            given = self.spans, self._device, window
            if self._kernel == "blocks" or not usual_heads:
                self._attentions[key] = Blocks(*given)
            elif self.cache is None:
                self._attentions[key] = flash.Parts(flash.for_training(*given, self._kernel == "cudnn"))
            else:
                self._attentions[key] = flash.Parts(flash.for_sampling(*given))
        return self._attentions[key]

    @cached_property
    def chunks(self) -> Chunks:
        """For recurrent layers."""
        return Chunks(self.spans, self._device, self.cache)


class _Attend(torch.autograd.Function):
    """The keys are gathered again for the backward pass: kept, they would grow as the context²."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, known: Tensor, scale: float, attention: Attention) -> Tensor:
        output, normaliser = attention.forward(query, known, scale)
        ctx.save_for_backward(query, known, output, normaliser)
        ctx.attention, ctx.scale = attention, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.attention.backward(gradient, *ctx.saved_tensors, scale=ctx.scale), None, None
