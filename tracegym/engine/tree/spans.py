"""A row of tokens as spans along the paths of a prefix tree, which is how every layer is told its shape."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: Nodes of a trie, from its root down.
Path = NDArray[np.int32]


class Span(NamedTuple):
    """The row's next `length` tokens are the last `length` nodes of `path`."""

    path: Path
    length: int

    @property
    def start(self) -> int:
        """The depth of its first token."""
        return len(self.path) - self.length


def joined(spans: Iterable[tuple[Sequence[int] | Path, int]]) -> list[Span]:
    """Without the empty ones, and with each that merely continues the one before made part of it."""
    found, last = list[Span](), None
    for nodes, length in spans:
        if length:
            path = np.asarray(nodes, np.int32)
            if length < len(path) and path.data[-length - 1] == last:
                length += found.pop().length
            found.append(Span(path, length))
            last = path.data[-1]
    return found


def shared_depth(first: Path, second: Path) -> int:
    """How many nodes two paths have in common. Once apart, they never meet again."""
    one, other = first.data, second.data  # plain numbers, which numpy's own are slow to make
    low, high = 0, min(len(first), len(second))
    while low < high and one[low] == other[low]:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if one[middle] == other[middle] else (low + 1, middle)
    return low
