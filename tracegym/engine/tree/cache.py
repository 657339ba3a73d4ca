"""What the sampler keeps of the tokens that it has computed, shared by prefix across turns and episodes."""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tracegym.engine.tree.trie import ROOT, Trie

#: Fewer tokens than this are cheap enough to compute again.
_LONG = 128


class PrefixCache:
    """Keys and values for each of `capacity` nodes of a trie, and recurrent states for `slots` of them."""

    def __init__(self, capacity: int, slots: int = 0, most: int = 0) -> None:
        """Its owner may raise `capacity`, and expects to go no further than `most`."""
        self.capacity, self.slots, self.most = capacity, slots, most
        self.trie = Trie()
        #: The tokens of finished replies, which the next turn of their episodes will extend.
        self.recent: deque[list[int]] = deque(maxlen=256)
        #: The slot of each node that has a state, the least recently used first. Slot 0 is the root's.
        self.states = OrderedDict[int, int]()
        self._free = list(range(slots, 0, -1))
        self._layers: dict[int, Tensor] = {}
        self._pools: dict[int, list[Tensor]] = {}

    def write(self, nodes: Tensor, layer: int, new: Tensor) -> Tensor:
        """Store a layer's new keys and values, a row for each node, and return those of all nodes."""
        store = self._layers.get(layer, new[:0])
        if len(store) < len(self.trie):
            # On CPU, memory costs nothing until it is written to, but malloc would keep an outgrown store.
            size = max(self.capacity, self.most) if new.is_cpu else min(2 * len(self.trie), self.capacity)
            store = self._layers[layer] = _grown(store, max(size, len(self.trie) * 9 // 8))
        return store.index_copy_(0, nodes, new)

    def pools(self, layer: int, roots: Iterable[Tensor], needed: int) -> list[Tensor]:
        """A recurrent layer's states, with room up to the slot `needed`. `roots` is read only once."""
        pools = self._pools.get(layer) or [each[None] for each in roots]
        if len(pools[0]) <= needed:
            pools = [_grown(each, min(2 * needed, self.slots) + 1) for each in pools]
        self._pools[layer] = pools
        return pools

    def assign(self, nodes: Sequence[int], spent: Iterable[int]) -> dict[int, int]:
        """Slots for the states of these nodes: first those of `spent` nodes, at last the longest unused."""
        self._free += [self.states.pop(node) for node in spent if node in self.states]
        nodes = nodes[-self.slots :]
        for node in [*filter(self.states.__contains__, nodes), *nodes]:
            if node not in self.states:
                self.states[node] = self._free.pop() if self._free else self.states.popitem(last=False)[1]
            self.states.move_to_end(node)
        return {node: self.states[node] for node in nodes}

    def lost(self, tokens: list[int]) -> bool:
        """Whether a long stretch of these tokens was computed lately, and has been evicted since."""
        end = len(self.trie.match(tokens)) + _LONG
        return end <= len(tokens) and any(each[:end] == tokens[:end] for each in self.recent)

    def evict(self, live: Collection[list[int]]) -> None:
        """Keep the live sequences, and recent ones while there is room to spare. Renumbers the nodes."""
        kept, moved = Trie(), dict[int, int]()

        def keep(tokens: list[int]) -> None:
            old = self.trie.match(tokens)
            moved.update(zip(old, kept.insert(tokens[: len(old)]), strict=True))

        for tokens in live:
            keep(tokens)
        for tokens in reversed(self.recent):
            if len(kept) + len(tokens) - len(kept.match(tokens)) <= self.capacity * 5 // 8:
                keep(tokens)
        self.trie = kept
        self._free += [slot for node, slot in self.states.items() if node not in moved]
        self.states = OrderedDict((moved[node], slot) for node, slot in self.states.items() if node in moved)
        # A shared prompt stays where it is.
        if changed := [pair for pair in moved.items() if pair[0] != pair[1]]:
            pairs = torch.tensor(changed)
            for store in self._layers.values():
                sources, targets = pairs.to(store.device).unbind(1)
                store.index_copy_(0, targets, store.index_select(0, sources))


def _grown(old: Tensor, rows: int) -> Tensor:
    new = old.new_empty(rows, *old.shape[1:])
    new[: len(old)] = old
    return new


@dataclass(frozen=True)
class CacheView:
    """The cache as one forward pass sees it. A layer reads all of its states before it writes any."""

    cache: PrefixCache
    #: The node of each of the row's tokens.
    nodes: Tensor
    #: The slots of the nodes whose recurrent states the pass starts from, and of those that it leaves.
    reading: dict[int, int]
    saving: dict[int, int]

    @classmethod
    def of(
        cls,
        cache: PrefixCache,
        nodes: Tensor,
        read: Iterable[int],
        saved: Sequence[int],
        spent: Iterable[int],
    ) -> "CacheView":
        reading = {node: cache.states[node] for node in read} | {ROOT: 0}
        return cls(cache, nodes, reading, cache.assign(saved, spent) if cache.slots else {})

    def keys(self, layer: int, new: Tensor) -> Tensor:
        return self.cache.write(self.nodes, layer, new)

    def states(
        self, layer: int, shapes: Sequence[Sequence[int]], types: Sequence[torch.dtype]
    ) -> list[Tensor]:
        roots = (self.nodes.new_zeros(shape, dtype=kind) for shape, kind in zip(shapes, types, strict=True))
        return self.cache.pools(layer, roots, max(self.saving.values(), default=0))
