"""The prefix tree of token sequences."""

from collections.abc import Sequence

ROOT = -1


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the prefix that two sequences have in common."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # by halves, since slices are compared far faster than a loop could
        middle = (low + high + 1) // 2
        low, high = (
            (middle, high) if list(first[low:middle]) == list(second[low:middle]) else (low, middle - 1)
        )
    return low


class Trie:
    """Nodes are numbered as they are made, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def match(self, tokens: Sequence[int], under: int = ROOT) -> list[int]:
        """The nodes of the longest prefix of `tokens` that is there already."""
        path = []
        for token in tokens:
            if (child := self._children.get((under, token))) is None:
                break
            path.append(under := child)
        return path

    def insert(self, tokens: Sequence[int], under: int = ROOT) -> list[int]:
        """The node of each token, made where it is missing."""
        path = self.match(tokens, under)
        for token in tokens[len(path) :]:
            parent = path[-1] if path else under
            path.append(len(self.tokens))
            self._children[parent, token] = path[-1]
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return path
