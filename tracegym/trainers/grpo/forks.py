"""Tree advantages: a rollout is credited only for the tokens at which it parted from others of its group."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from tracegym.core.groups import Forks
from tracegym.core.trajectory import Tokens, Trajectory
from tracegym.engine.tree.trie import Trie


def forks_of(group: Sequence[tuple[Trajectory, float]], unit: float) -> list[list[Forks | None]]:
    """For each step of each rollout, or None for one that has no sampled tokens.

    A token's advantage is the mean reward of the rollouts that wrote it in that very context, less the mean
    of all that had the context, over `unit`. Where they all wrote the same, or one is alone, that is 0.
    """
    trie, reached, chose = Trie(), defaultdict[int, list[float]](list), defaultdict[int, list[float]](list)

    def walked(tokens: Tokens, reward: float) -> list[int]:
        nodes = trie.insert(tokens.prompt + tokens.completion)[len(tokens.prompt) :]
        for node in nodes:
            reached[trie.parents[node]].append(reward)
            chose[node].append(reward)
        return nodes

    def forks(nodes: list[int]) -> Forks:
        means = ((fmean(chose[node]), fmean(reached[trie.parents[node]])) for node in nodes)
        return [
            (at, (after - before) / unit)
            for at, (after, before) in enumerate(means)
            if not math.isclose(after, before)
        ]

    paths = [
        [walked(step.tokens, reward) if step.tokens else None for step in run.steps] for run, reward in group
    ]
    return [[None if nodes is None else forks(nodes) for nodes in steps] for steps in paths]
