"""A KV cache shared by prefix across turns and episodes."""

from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

from tracegym.core.trie import Trie


class PrefixCache:
    """Keys and values for each node of a trie, with room for `capacity` nodes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.trie = Trie()
        #: The tokens of finished replies, which the next turn of their episodes will extend.
        self.recent: deque[list[int]] = deque(maxlen=256)
        self._layers: dict[int, list[Tensor]] = {}

    def write(self, nodes: Tensor, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, and return those of all nodes."""
        stores = self._layers.setdefault(
            layer, [values.new_empty(*new.shape[:2], 0, new.shape[3]) for new in (keys, values)]
        )
        for index, new in enumerate((keys, values)):
            old = stores[index]
            if old.shape[2] < len(self.trie):
                size = max(len(self.trie), min(2 * len(self.trie), self.capacity))
                stores[index] = old.new_empty(*old.shape[:2], size, old.shape[3])
                stores[index][:, :, : old.shape[2]] = old
            stores[index].index_copy_(2, nodes, new.to(old.dtype))
        return stores[0], stores[1]

    def evict(self, live: Iterable[list[int]]) -> None:
        """Keep the live sequences, and recent ones while half of the room is free. Renumbers the nodes."""
        kept, moved = Trie(), dict[int, int]()

        def keep(tokens: list[int]) -> None:
            old = self.trie.match(tokens)
            moved.update(zip(kept.insert(tokens[: len(old)]), old, strict=True))

        for tokens in live:
            keep(tokens)
        for tokens in reversed(self.recent):
            if len(kept) + len(tokens) <= self.capacity // 2:
                keep(tokens)
        self.trie = kept
        sources = torch.tensor([moved[node] for node in range(len(kept))], dtype=torch.long)
        for stores in self._layers.values():
            for store in stores:
                store[:, :, : len(kept)] = store.index_select(2, sources.to(store.device))
