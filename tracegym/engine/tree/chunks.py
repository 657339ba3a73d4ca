"""A row's tree as chunks for recurrent layers. Each chunk starts from the state in which its parent ends."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tracegym.engine.tree.cache import CacheView
from tracegym.engine.tree.spans import Span
from tracegym.engine.tree.trie import ROOT

_SIZES = (64, 32, 16, 4, 1)
#: Carrying a state through one more chunk costs about as much as this many tokens.
_STATE_COST = 24
#: Levels are computed about this many tokens at a time, which bounds the memory that their terms take.
SLAB_TOKENS = {"cpu": 512, "gpu": 4096}


class Segment(NamedTuple):
    """A stretch of the row that does not branch."""

    row: int
    nodes: list[int]
    #: The node before its first.
    parent: int


class Level(NamedTuple):
    """Chunks that are equally far from a known state, and so can be computed together."""

    width: int
    #: The place of each one's parent in the level before. None if that is its own place.
    parents: Tensor | None
    #: The places of those whose last state the cache keeps, and its slots for them.
    kept: tuple[Tensor, Tensor] | None


class _Chunk(NamedTuple):
    level: int
    #: The number of its parent; on the first level, the node that it follows.
    parent: int
    rows: range
    last: int


class Chunks:
    """All have `size` places, of which the last may be empty. They are in the order of their levels."""

    def __init__(self, spans: Sequence[Span], device: torch.device, cache: CacheView | None) -> None:
        self._tensor = tensor = partial(torch.tensor, dtype=torch.long, device=device)
        slots = cache.saving if cache else {}
        self.segments = _segments(spans, {*slots})
        lengths = [len(each.nodes) for each in self.segments]
        # A level is never divided, and may have a chunk of every span.
        sizes = [each for each in _SIZES if each * len(spans) <= 2 * SLAB_TOKENS["gpu"]] or [1]
        self.size = min(sizes, key=lambda n: sum(-(-each // n) for each in lengths) * (n + _STATE_COST))
        self._made = made = _chunks(self.segments, self.size)
        self._order = order = sorted(range(len(made)), key=lambda at: made[at].level)
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}
        #: For each chunk, how many of its places hold a token; and for each token, its place.
        self.lengths, starts = tensor([len(made[at].rows) for at in order]), [0] * sum(lengths)
        for place, at in enumerate(order):
            rows = made[at].rows
            starts[rows.start : rows.stop] = range(place * self.size, place * self.size + len(rows))
        self.places = tensor(starts)
        first = [made[at].parent for at in order if not made[at].level]
        #: The cache's slot for the state that each chunk of the first level starts from.
        self.sources = tensor([cache.reading[node] if cache else 0 for node in first])
        self._kept = [place for place, at in enumerate(order) if made[at].last in slots]
        #: The slots of all states that the cache keeps, in the order of the chunks.
        self.slots = tensor([slots[made[order[place]].last] for place in self._kept])
        self.slabs: list[list[Level]] = []
        before, room = dict[int, int](), 0
        for level, alike in groupby(order, lambda at: made[at].level):
            numbers = list(alike)
            parents = [before[made[at].parent] for at in numbers] if level else None
            kept = [
                (place, slots[made[at].last]) for place, at in enumerate(numbers) if made[at].last in slots
            ]
            if room <= 0:
                self.slabs.append([])
                room = SLAB_TOKENS["cpu" if device.type == "cpu" else "gpu"]
            room -= len(numbers) * self.size
            self.slabs[-1].append(
                Level(
                    len(numbers),
                    None if parents in (None, [*range(len(before))]) else tensor(parents),
                    (tensor([place for place, _ in kept]), tensor([to for _, to in kept])) if kept else None,
                )
            )
            before = {at: place for place, at in enumerate(numbers)}

    def windows(self, back: int) -> tuple[Tensor, Tensor]:
        """For a convolution that looks `back` tokens: what each chunk reads, and how each kept one ends.

        They index the inputs that come before each chunk of the first level, followed by the row's.
        """
        if back not in self._windows:
            made, tails, windows, offset = self._made, dict[int, list[int]](), [], back * len(self.sources)
            for place, at in enumerate(self._order):
                chunk = made[at]
                before = tails[chunk.parent] if chunk.level else range(place * back, (place + 1) * back)
                read = [*before, *range(offset + chunk.rows.start, offset + chunk.rows.stop)]
                tails[at] = read[len(read) - back :]
                windows.append(read + read[-1:] * (self.size - len(chunk.rows)))
            ends = [tails[self._order[place]] for place in self._kept]
            self._windows[back] = self._tensor(windows), self._tensor(ends)
        return self._windows[back]


def _segments(spans: Sequence[Span], cuts: set[int]) -> list[Segment]:
    """Spans are cut after each node that another span follows, and after `cuts`. Parents come first."""
    parents = [int(span.path[span.start - 1]) if span.start else ROOT for span in spans]
    cuts.update(parents)
    segments, row = list[Segment](), 0
    for span, parent in zip(spans, parents, strict=True):
        nodes, start = span.path[span.start :].tolist(), 0
        for end, node in enumerate(nodes, 1):
            if node in cuts or end == len(nodes):
                segments.append(Segment(row + start, nodes[start:end], parent))
                parent, start = node, end
        row += len(nodes)
    return sorted(segments, key=lambda each: each.nodes[0])


def _chunks(segments: Sequence[Segment], size: int) -> list[_Chunk]:
    made, ending = list[_Chunk](), dict[int, int]()
    for row, nodes, parent in segments:
        for start in range(0, len(nodes), size):
            end = min(start + size, len(nodes))
            level, above = (made[at].level + 1, at) if (at := ending.get(parent)) is not None else (0, parent)
            parent, ending[nodes[end - 1]] = nodes[end - 1], len(made)
            made.append(_Chunk(level, above, range(row + start, row + end), parent))
    return made
