"""What each rollout of a group earned, and how that compares with the others."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tracegym.core.trajectory import Trajectory

#: The rollouts of one task, each with its total reward.
Group = list[tuple[Trajectory, float]]


def rewarded(rollouts: Sequence[Trajectory], weights: Mapping[str, float]) -> Group:
    """The rollouts that have every reward. One that has not is left out: it is not a zero."""
    return [
        (rollout, sum(weight * rollout.score.components[name] for name, weight in weights.items()))
        for rollout in rollouts
        if rollout.score is not None and not rollout.score.absent
    ]


def advantages(rewards: Sequence[float], *, scale: bool = True) -> list[float]:
    """A = (r - mean) / (deviation + 1e-4) within one group; without `scale`, r - mean."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards) + 1e-4 if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]


def step_advantages(group: Group, *, scale: bool = True, discount: float = 0.95) -> list[list[float]]:
    """GiGPO: each step's discounted return, against those of the group's steps from the same state.

    The return of step t of T is discount ** (T - t) * r. A state is what the model was last told.
    """
    visits = defaultdict[object, list[tuple[int, int, float]]](list)
    for number, (rollout, reward) in enumerate(group):
        for at, step in enumerate(rollout.steps):
            if step.tokens:
                told = step.messages[-1].content if step.messages else None
                visits[step.agent, told].append(
                    (number, at, reward * discount ** (len(rollout.steps) - 1 - at))
                )
    found = [[0.0] * len(rollout.steps) for rollout, _ in group]
    for alike in visits.values():
        for (number, at, _), each in zip(
            alike, advantages([paid for *_, paid in alike], scale=scale), strict=True
        ):
            found[number][at] = each
    return found
