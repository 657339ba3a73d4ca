"""Packs a batch of model calls into prefix trees. Hidden states are shared; losses never are."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tracegym.core.trajectory import Step
from tracegym.engine.tree.trie import ROOT, Trie, shared_length


@dataclass(frozen=True)
class Example:
    """One model call, with what the loss needs. `weight` multiplies the loss of each completion token."""

    prompt: Sequence[int]
    completion: Sequence[int]
    weight: float = 1.0
    #: One for all of the completion's tokens, or one for each.
    advantage: float | list[float] = 0.0
    old_logprobs: Sequence[float] = ()
    #: The step, when the loss must see the mask that its `tool_choice` or `response_format` gave the sampler.
    sampled_in: Step | None = None

    @property
    def inputs(self) -> list[int]:
        """The last token predicts nothing, so it is not fed."""
        return [*self.prompt, *self.completion[:-1]]


class Tree:
    """One row for the network. Each occurrence of a completion token has its own entry in `sources`."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        self.trie = Trie()
        #: Paths from the root, each with the number of nodes at its end that it added.
        self.spans: list[tuple[list[int], int]] = []
        #: The node whose output predicts each completion token, and that token.
        self.sources: list[int] = []
        self.targets: list[int] = []
        #: How many nodes' activations there is room for, once a policy has said.
        self.kept_tokens: int | None = None
        #: The targets' log-probabilities before a round's first update, where they are not the sampler's.
        self.proximal_logprobs: list[float] | None = None
        path, inputs = list[int](), list[int]()
        for example in examples:
            before, shared = len(self.trie), shared_length(inputs, inputs := example.inputs)
            path = path[:shared] + self.trie.insert(inputs[shared:], path[shared - 1] if shared else ROOT)
            self.spans.append((path, len(self.trie) - before))
            self.sources += path[len(example.prompt) - 1 :]
            self.targets += example.completion


def pack(examples: Sequence[Example], max_tokens: int, *, branch: bool = True) -> list[Tree]:
    """Trees of at most `max_tokens` nodes, unless a single path is longer.

    Sorted, each example adds `length - shared` nodes, where `shared` is the prefix it has in common with
    the one before. A cut makes that prefix be computed again, so it goes where the prefix is shortest.
    Without `branch`, a tree is one path: only calls that extend each other share a row.
    """
    ordered = sorted(((example.inputs, example) for example in examples), key=lambda pair: pair[0])
    inputs = [tokens for tokens, _ in ordered]
    shared = [0, *(shared_length(*pair) for pair in pairwise(inputs))]
    trees, start = [], 0
    while start < len(inputs):
        size, end, cuts = len(inputs[start]), start + 1, []
        while end < len(inputs):
            if shared[end] < len(inputs[end - 1]):
                cuts.append((size < max_tokens // 2, shared[end], -end))
            size += len(inputs[end]) - shared[end]
            if cuts and (size > max_tokens or not branch):
                end = -min(cuts)[2]
                break
            end += 1
        trees.append(Tree([example for _, example in ordered[start:end]]))
        start = end
    return trees
