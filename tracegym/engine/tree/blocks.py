"""Tree attention on any device: a block of queries at a time, over their ancestors, under a mask."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from tracegym.engine.tree.spans import Span, shared_depth

MAX_QUERIES = {"cpu": 256, "gpu": 512}
#: A long span is cut into pieces of this many, since a block also computes the pairs that it hides.
_PIECE = {"cpu": 128, "gpu": 512}
#: What one more block costs, in query-key pairs.
_CALL_COST = {"cpu": 1_500, "gpu": 500_000}
#: The CPU's fused backward pass gains nothing from being cut into pieces of fewer keys.
_FEW_KEYS = 512
#: The CPU's kernels are private, but only so does the first give what the second needs.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Blocks:
    """Tensors are rearranged once for all blocks: for a small one, that takes as long as its products."""

    def __init__(self, spans: Sequence[Span], device: torch.device, window: int | None) -> None:
        self.parts = list(_blocks(spans, device, window))

    def forward(self, query: Tensor, known: Tensor, scale: float) -> tuple[Tensor, Tensor | None]:
        (_, heads, size), groups = query.shape, known.shape[1]
        copies, fused, outputs, normalisers = heads // groups, _fused(known, size), [], []
        for block, own in zip(self.parts, self._split(_stacked(query, groups), copies), strict=True):
            given, mask = (own, *block.gathered(known, size)), block.mask(copies, query.dtype)
            if fused:
                output, normaliser = _FORWARD(*given, attn_mask=mask, scale=scale)
                normalisers.append(normaliser)
            else:
                output = _plain(*given, mask=mask, scale=scale)
            outputs.append(output)
        whole = _unstacked(torch.cat(outputs, 2), copies).contiguous()
        return whole, torch.cat(normalisers, 2) if fused else None

    def backward(self, *tensors: Any, scale: float) -> tuple[Tensor, Tensor]:
        gradient, query, known, output, normaliser = tensors
        (_, heads, size), groups = query.shape, known.shape[1]
        copies, fused = heads // groups, _fused(known, size)
        rows = [_stacked(gradient, groups), _stacked(query, groups)]
        rows += [_stacked(output, groups), normaliser] if fused else []
        of_queries, of_known = [], torch.zeros_like(known, dtype=torch.float32)
        pieces = (self._split(each, copies) for each in rows)
        for block, slope, own, *results in zip(self.parts, *pieces, strict=True):
            given, mask = [own, *block.gathered(known, size)], block.mask(copies, query.dtype)
            if fused:
                backward = _fused_backward if query.dtype == torch.float32 else _bf16_backward
                found = backward(slope, *given, *results, mask=mask, scale=scale)
            else:
                given = [each.detach().requires_grad_() for each in given]
                with torch.enable_grad():
                    again = _plain(*given, mask=mask, scale=scale)
                found = torch.autograd.grad(again, given, slope)
            of_queries.append(found[0])
            seen = torch.cat([each[0].transpose(0, 1) for each in found[1:]], 2)
            of_known.index_add_(0, block.nodes, seen.float())
        return _unstacked(torch.cat(of_queries, 2), copies), of_known.to(known.dtype)

    def _split(self, stacked: Tensor, copies: int) -> Sequence[Tensor]:
        return stacked.tensor_split([block.rows.start * copies for block in self.parts[1:]], 2)


class Block:
    """`shared` says how many nodes each span has in common with the one before."""

    def __init__(
        self, rows: slice, spans: list[Span], shared: list[int], device: torch.device, window: int | None
    ) -> None:
        self._spans, self._shared, self._window = spans, shared, window
        self.rows = rows
        own = (span.path[depth:] for span, depth in zip(spans, shared, strict=True))
        nodes = torch.from_numpy(np.concatenate([*own]) if len(spans) > 1 else spans[0].path)
        self.nodes = nodes.to(device)
        self._masks: dict[int, Tensor] = {}

    def gathered(self, known: Tensor, size: int) -> Sequence[Tensor]:
        """Its keys and its values, as [1, heads, nodes, size]."""
        return known.index_select(0, self.nodes).transpose(0, 1)[None].tensor_split([size], 3)

    def mask(self, copies: int, dtype: torch.dtype) -> Tensor | None:
        if self.rows.stop - self.rows.start == 1 and self._window is None:
            return None
        if (mask := self._masks.get(copies)) is None:
            hidden = self.hidden().repeat_interleave(copies, 0)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            # All blocks' masks together grow with the square of the context, so a GPU makes each anew.
            if mask.is_cpu:
                self._masks[copies] = mask
        return mask

    def hidden(self) -> Tensor:
        """For each query and node, whether the query cannot see it."""
        device, ends = self.nodes.device, [len(span.path) for span in self._spans]
        owner, depth = _spread(self._shared, ends, device)
        asker, reach = _spread([span.start for span in self._spans], ends, device)
        # How deep each span's path follows that of each span up to itself.
        order = torch.arange(len(ends), device=device)
        later, shared = order[:, None] - order, torch.tensor(self._shared, device=device)[:, None]
        follows = torch.where(later > 0, shared, max(ends)).cummin(0).values * (later >= 0)
        hidden = (depth >= follows[:, owner])[asker] | (depth > reach[:, None])
        return hidden if self._window is None else hidden | (depth <= reach[:, None] - self._window)


def _blocks(spans: Sequence[Span], device: torch.device, window: int | None) -> Iterator[Block]:
    """Spans share a block while that costs less than keeping them apart, so cost follows the tree's paths."""
    kind = "cpu" if device.type == "cpu" else "gpu"
    overhead, step, most = _CALL_COST[kind], _PIECE[kind], MAX_QUERIES[kind]
    pieces, shared = list[Span](), list[int]()
    first = queries = keys = 0
    for span in spans:
        for start in range(span.start, len(span.path), step):
            path = span.path[: start + step]
            count, common = len(path) - start, shared_depth(path, pieces[-1].path) if pieces else 0
            apart = _cost(queries, keys) + _cost(count, len(path)) + overhead
            together = _cost(queries + count, keys + len(path) - common)
            if pieces and (queries + count > most or together > apart):
                yield Block(slice(first, first + queries), pieces, shared, device, window)
                first, pieces, shared, queries, keys, common = first + queries, [], [], 0, 0, 0
            pieces.append(Span(path, count))
            shared.append(common)
            queries, keys = queries + count, keys + len(path) - common
    yield Block(slice(first, first + queries), pieces, shared, device, window)


def _fused(known: Tensor, size: int) -> bool:
    """Whether the CPU's kernel takes them, which needs keys and values of one size."""
    return known.is_cpu and known.shape[2] == 2 * size


def _fused_backward(*tensors: Tensor, mask: Tensor | None, scale: float) -> Sequence[Tensor]:
    """The kernel gives each thread whole heads, and a small model has too few of them to go round.

    Given the forward pass's results, any stretch of the keys can be done by itself. So many keys are cut
    into a batch of pieces, whose gradients of the queries add up.
    """
    gradient, query, key, value, output, normaliser = tensors
    threads, (_, groups, count, _) = torch.get_num_threads(), key.shape
    pieces = min(threads // math.gcd(threads, groups), count // _FEW_KEYS)
    if pieces < 2 or mask is None:
        return tuple(_BACKWARD(*tensors, 0.0, False, attn_mask=mask, scale=scale))
    if short := -count % pieces:
        key, value = pad(key, (0, 0, 0, short)), pad(value, (0, 0, 0, short))
        mask = pad(mask, (0, short), value=-torch.inf)
    key, value, mask = (
        torch.unflatten(each, 1, (pieces, -1)).transpose(0, 1) for each in (key[0], value[0], mask)
    )
    gradient, query, output, normaliser = (
        each.expand(pieces, *each.shape[1:]) for each in (gradient, query, output, normaliser)
    )
    of_query, *others = _BACKWARD(
        gradient, query, key, value, output, normaliser, 0.0, False, attn_mask=mask[:, None], scale=scale
    )
    whole = (each.transpose(0, 1).flatten(1, 2)[None, :, :count] for each in others)
    return of_query.sum(0, keepdim=True), *whole


def _bf16_backward(*tensors: Tensor, mask: Tensor | None, scale: float) -> Sequence[Tensor]:
    """In plain products, which take a third of the fused kernel's time in bf16.

    Some models' scores run into the thousands, where bf16 has steps of 8. So the normaliser is taken off as
    the product is written, before the rounding. The softmax makes up for the normaliser's own rounding.
    """
    gradient, query, key, value, _, normaliser = (each[0] for each in tensors)
    key, value = key.contiguous(), value.contiguous()
    shift = normaliser.to(query.dtype).contiguous()[..., None]
    shares = (query.new_zeros(key.shape[1]) if mask is None else mask) - shift
    # In place, since fresh memory of this size costs as much as the work.
    torch.softmax(shares.baddbmm_(query, key.mT, alpha=scale), -1, out=shares)
    of_scores = gradient.bmm(value.mT)
    torch.ops.aten._softmax_backward_data.out(of_scores, shares, -1, shares.dtype, grad_input=of_scores)
    found = of_scores.bmm(key).mul_(scale), of_scores.mT.bmm(query).mul_(scale), shares.mT.bmm(gradient)
    return [each[None] for each in found]


def _plain(*given: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    query, key, value = given
    if not query.is_cuda:
        scores = query @ key.mT * scale
        return (scores if mask is None else scores + mask).softmax(-1) @ value
    # Nearly every block has a new shape, and cuDNN would build and keep a graph for each.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _cost(queries: int, keys: int) -> int:
    """In query-key pairs. Gathering a key costs about as much as eight of them."""
    return (queries + 8) * keys


def _spread(starts: list[int], ends: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each number in these ranges, the place of its range, and the number."""
    sizes = np.subtract(ends, starts)
    places = np.repeat(np.arange(len(sizes)), sizes)
    numbers = np.arange(len(places)) + (ends - sizes.cumsum())[places]
    return torch.from_numpy(places).to(device), torch.from_numpy(numbers).to(device)


def _stacked(query: Tensor, groups: int) -> Tensor:
    """Heads that share keys become more queries, so that the keys are not copied for each."""
    return torch.unflatten(query, 1, (groups, -1)).transpose(0, 1).flatten(1, 2)[None]


def _unstacked(output: Tensor, copies: int) -> Tensor:
    return torch.unflatten(output[0], 1, (-1, copies)).transpose(0, 1).flatten(1, 2)
