"""What GRPO made of one task's rollouts: their rewards, and the advantages that it trained on."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from tracegym.core.noun import Noun

#: With tree advantages: the place in a reply of each token whose advantage is not 0, and that advantage.
Forks = list[tuple[int, float]]


class Member(Noun):
    #: Its trajectory's. None once that is deleted.
    id: str | None
    #: The verifier's, as the trainer had it. A later label does not change it.
    outcome: float | None = None
    #: None if it lacks one of the rewards, and so was left out.
    reward: float | None = None
    advantage: float | None = None
    #: The advantage of all of each step's tokens, or its forks. None for a step that had none to learn from.
    steps: list[float | Forks | None] = []


class ScoredGroup(Noun):
    members: list[Member]
    #: Of the rewards.
    mean: float | None = None
    deviation: float | None = None


@runtime_checkable
class GroupListener(Protocol):
    """A step listener that is told of each step's groups too, just before its metrics."""

    def groups(self, step: int, groups: Sequence[ScoredGroup]) -> None: ...
