"""Tree attention on CUDA in bf16, with the kernels that come with torch. Nothing is compiled or fetched.

Each span attends to its own path. Where neighbouring spans have a long trunk in common, they attend to
that together, and each only to the rest of its path. The operators are private, since the public ones
do not give the normaliser with which two parts are joined. `branching.py` tries them before they are used.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tracegym.engine.tree.spans import Span, shared_depth

MAX_HEAD = 256
#: Bounds the copy of keys and values that one call gathers. Their gradients are several times as wide.
MAX_KEYS, _TRAINING_SHARE = 1 << 17, 4
_MIN_TRUNK = 1024
#: cuDNN builds and keeps a graph for each shape, so it is given multiples of this.
_TILE = 512


class Paths:
    """One call of FlashAttention for several spans. Unless `causal`, a span's tokens lie below its path."""

    def __init__(
        self, first: int, spans: Sequence[Span], device: torch.device, window: int | None, causal: bool = True
    ) -> None:
        queries, keys = [span.length for span in spans], [len(span.path) for span in spans]
        self.rows = slice(first, first + sum(queries))
        numbers = np.concatenate(
            [[0, *accumulate(queries), 0, *accumulate(keys)], *(span.path for span in spans)], dtype=np.int32
        )
        *offsets, self.nodes = torch.from_numpy(numbers).to(device).split([len(spans) + 1] * 2 + [sum(keys)])
        # Told of one query each, it would take heads for queries, and lay out its normaliser for those.
        self._shape = (*offsets, max(*queries, 2), max(keys), 0.0, causal)
        self._window = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        self._noise: Sequence[Tensor] = ()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        output, normaliser, *self._noise, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *self._shape, False, scale=scale, **self._window
        )
        return output, normaliser.t()

    def backward(self, *tensors: Any, scale: float) -> Sequence[Tensor]:
        *given, normaliser = tensors
        found: Sequence[Tensor] = torch.ops.aten._flash_attention_backward(
            *given, normaliser.t().contiguous(), *self._shape, *self._noise, scale=scale, **self._window
        )
        return found


class Trunk:
    """One call of cuDNN's attention for a long trunk. The rows begin at the depth `start`."""

    def __init__(self, first: int, count: int, start: int, trunk: Any, device: torch.device) -> None:
        self.rows, self.nodes = slice(first, first + count), torch.from_numpy(trunk).to(device)
        # A query's place must be its depth for as long as it is inside the trunk.
        self._causal = start < len(trunk)
        self._above = start * self._causal
        self._below = -(self._above + count) % _TILE
        self._state: Sequence[Any] = ()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        output, normaliser, *self._state, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            self._padded(query), _batch(key), _batch(value), None, True, 0.0, self._causal, scale=scale
        )
        return self._cut(output), self._cut(normaliser.view(*output.shape[:-1], 1))[..., 0]

    def backward(self, *tensors: Any, scale: float) -> Sequence[Tensor]:
        gradient, query, key, value, output, normaliser = tensors
        *lengths, seed, offset = self._state
        of_query, *others = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *(self._padded(gradient), self._padded(query), _batch(key), _batch(value), self._padded(output)),
            *(self._padded(normaliser[..., None]).contiguous(), seed, offset, None, *lengths),
            *(0.0, self._causal),
            scale=scale,
        )
        return [self._cut(of_query), *(each[0].transpose(0, 1) for each in others)]

    def _padded(self, rows: Tensor) -> Tensor:
        return _batch(pad(rows, (0, 0, 0, 0, self._above, self._below)))

    def _cut(self, batch: Tensor) -> Tensor:
        return batch[0, :, self._above : batch.shape[2] - self._below].transpose(0, 1)


def _batch(rows: Tensor) -> Tensor:
    return rows.contiguous().transpose(0, 1)[None]


class Parts:
    """Each attends from some of the row's tokens to some nodes."""

    def __init__(self, parts: Iterable[Paths | Trunk]) -> None:
        self.parts = list(parts)

    def forward(self, query: Tensor, known: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Where parts have rows in common, each counts by its share of the softmax's denominator."""
        size = query.shape[2]
        found = [part.forward(query[part.rows], *_gathered(known, part, size), scale) for part in self.parts]
        if len(found) == 1:
            return found[0][0].contiguous(), found[0][1]
        if sum(len(output) for output, _ in found) == len(query):
            outputs, normalisers = zip(*found, strict=True)
            return torch.cat(outputs), torch.cat(normalisers)
        whole = query.new_zeros(query.shape)
        total = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)
        for part, (output, normaliser) in zip(self.parts, found, strict=True):
            before = total[part.rows]
            whole[part.rows].lerp_(output, (normaliser - before).sigmoid_()[..., None].to(output.dtype))
            torch.logaddexp(before, normaliser, out=before)
        return whole, total

    def backward(self, *tensors: Any, scale: float) -> tuple[Tensor, Tensor]:
        gradient, query, known, *results = tensors
        gradient, size = gradient.contiguous(), query.shape[2]
        of_query, of_known = torch.zeros_like(query), torch.zeros_like(known, dtype=torch.float32)
        for part in self.parts:
            rows, own = part.rows, [each[part.rows] for each in results]
            first, *others = part.backward(
                gradient[rows], query[rows], *_gathered(known, part, size), *own, scale=scale
            )
            of_query[rows].add_(first)
            of_known.index_add_(0, part.nodes, torch.cat(others, 2).float())
        return of_query, of_known.to(known.dtype)


def _gathered(known: Tensor, part: Paths | Trunk, size: int) -> tuple[Tensor, Tensor]:
    seen = known.index_select(0, part.nodes)
    return seen[..., :size], seen[..., size:]


class _Group(NamedTuple):
    first: int
    spans: list[Span]
    #: How many nodes all of their paths have in common.
    trunk: int


def for_training(
    spans: Sequence[Span], device: torch.device, window: int | None, cudnn: bool
) -> Iterator[Paths | Trunk]:
    """Needs spans in depth-first order, so that only the first of a group can begin inside its trunk."""
    paths = partial(_paths, device=device, most=MAX_KEYS // _TRAINING_SHARE)
    groups = _groups(spans, [len(span.path) for span in spans]) if cudnn and window is None else None
    for long, alike in groupby(groups or [_Group(0, [*spans], 0)], lambda group: group.trunk >= _MIN_TRUNK):
        if not long:
            short = list(alike)
            yield from paths(short[0].first, [span for group in short for span in group.spans], window)
            continue
        for first, members, common in alike:
            depth, count = common - common % _TILE, sum(span.length for span in members)
            rest = [Span(path[depth:], min(length, len(path) - depth)) for path, length in members]
            below = first + count - sum(span.length for span in rest)
            yield from paths(below, [span for span in rest if span.length], None)
            yield Trunk(first, count, members[0].start, members[0].path[:depth], device)


def for_sampling(spans: Sequence[Span], device: torch.device, window: int | None) -> Iterator[Paths]:
    """All trunks go into one call, since a pass of few tokens waits for the host to launch each."""
    paths = partial(_paths, device=device, most=MAX_KEYS)
    groups = _groups(spans, [span.start for span in spans])
    if window is not None or len(groups) == len(spans):
        yield from paths(0, spans, window)
        return
    rest = [Span(path[group.trunk :], length) for group in groups for path, length in group.spans]
    yield from paths(0, rest, None)
    for has_trunk, alike in groupby(groups, lambda group: group.trunk > 0):
        if has_trunk and (some := list(alike)):
            trunks = [Span(g.spans[0].path[: g.trunk], sum(span.length for span in g.spans)) for g in some]
            yield from paths(some[0].first, trunks, None, causal=False)


def _groups(spans: Sequence[Span], limits: Sequence[int]) -> list[_Group]:
    """A span joins its neighbours if their trunk stays long, and serves no fewer query-key pairs."""
    groups, row = list[_Group](), 0
    for span, limit in zip(spans, limits, strict=True):
        first, members, trunk = groups[-1] if groups else _Group(0, [span], 0)
        common = min(limit, shared_depth(members[0].path[:trunk], span.path))
        if common >= _MIN_TRUNK and (not members[1:] or common * (len(members) + 1) >= trunk * len(members)):
            members.append(span)
            groups[-1] = _Group(first, members, common)
        else:
            groups.append(_Group(row, [span], limit))
        row += span.length
    return groups


def _paths(
    first: int,
    spans: Sequence[Span],
    window: int | None,
    device: torch.device,
    most: int,
    causal: bool = True,
) -> Iterator[Paths]:
    start = keys = 0
    for end, span in enumerate(spans, 1):
        keys += len(span.path)
        if end == len(spans) or keys + len(spans[end].path) > most:
            yield (part := Paths(first, spans[start:end], device, window, causal))
            first, start, keys = part.rows.stop, end, 0
