"""Attention over a prefix tree: each token sees its ancestors. The sampler and the trainers share it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from tracegym.engine.tree import flash
from tracegym.engine.tree.blocks import blocks
from tracegym.engine.tree.cache import CacheView
from tracegym.engine.tree.chunks import Chunks
from tracegym.engine.tree.spans import Path, joined

#: What computes attention. With cudnn, FlashAttention still does all but the long trunks.
Kernel = Literal["blocks", "flash", "cudnn"]


class Part(Protocol):
    """Attention of some of the row's tokens to some nodes. Tensors are [tokens, heads, size]."""

    rows: slice
    nodes: Tensor

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the log of the softmax's denominator if other parts may have the same rows."""

    def backward(self, *tensors: Any, scale: float) -> Sequence[Tensor]:
        """From the output's gradient, the three inputs and both results of all parts, to three gradients."""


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
        self._parts: dict[tuple[int | None, bool], list[Part]] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
        self.windows.append(window)
        size = key.shape[3]
        # One row for each node, so that a part's keys and values are gathered in one copy.
        known = torch.cat([key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)], 2)
        if self.cache is not None:
            known = self.cache.keys(layer, known)
        parts = self.parts(window, size == value.shape[3] <= flash.MAX_HEAD and not size % 8)
        given = query[0].transpose(0, 1).to(value.dtype), known, parts, scale or size**-0.5
        with torch.autocast(self._device.type, enabled=False):
            output: Tensor = _Attend.apply(*given) if torch.is_grad_enabled() else _forward(*given)[0]  # type: ignore[no-untyped-call]
        return output[None]

    def parts(self, window: int | None = None, usual_heads: bool = True) -> list[Part]:
        if (key := (window, usual_heads)) not in self._parts:
            found: Iterable[Part]
            if self._kernel == "blocks" or not usual_heads:
                found = blocks(self.spans, self._device, window)
            elif self.cache is None:
                found = flash.for_training(self.spans, self._device, window, self._kernel == "cudnn")
            else:
                found = flash.for_sampling(self.spans, self._device, window)
            self._parts[key] = list(found)
        return self._parts[key]

    @cached_property
    def chunks(self) -> Chunks:
        """For recurrent layers."""
        return Chunks(self.spans, self._device, self.cache)


def _gathered(known: Tensor, part: Part, size: int) -> tuple[Tensor, Tensor]:
    seen = known.index_select(0, part.nodes)
    return seen[..., :size], seen[..., size:]


def _forward(query: Tensor, known: Tensor, parts: list[Part], scale: float) -> tuple[Tensor, Tensor | None]:
    """Where parts have rows in common, each counts by its share of the softmax's denominator."""
    size = query.shape[2]
    found: list[Any] = [
        part.forward(query[part.rows], *_gathered(known, part, size), scale) for part in parts
    ]
    if len(found) == 1:
        return found[0][0].contiguous(), found[0][1]
    if sum(len(output) for output, _ in found) == len(query):
        outputs, normalisers = zip(*found, strict=True)
        return torch.cat(outputs), None if normalisers[0] is None else torch.cat(normalisers)
    whole = query.new_zeros(query.shape)
    total = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)
    for part, (output, normaliser) in zip(parts, found, strict=True):
        before = total[part.rows]
        whole[part.rows].lerp_(output, (normaliser - before).sigmoid_()[..., None].to(output.dtype))
        torch.logaddexp(before, normaliser, out=before)
    return whole, total


class _Attend(torch.autograd.Function):
    """Gathers each part's keys again for the backward pass: kept, they would grow as the context²."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, known: Tensor, parts: list[Part], scale: float) -> Tensor:
        output, normaliser = _forward(query, known, parts, scale)
        ctx.save_for_backward(query, known, output, normaliser)
        ctx.parts, ctx.scale = parts, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        query, known, *results = ctx.saved_tensors
        gradient, size = gradient.contiguous(), query.shape[2]
        of_query, of_known = torch.zeros_like(query), torch.zeros_like(known, dtype=torch.float32)
        for part in ctx.parts:
            rows, own = part.rows, [None if each is None else each[part.rows] for each in results]
            first, *others = part.backward(
                gradient[rows], query[rows], *_gathered(known, part, size), *own, scale=ctx.scale
            )
            of_query[rows].add_(first)
            of_known.index_add_(0, part.nodes, torch.cat(others, 2).float())
        return of_query, of_known.to(known.dtype), None, None
