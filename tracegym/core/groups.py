"""What GRPO made of one task's rollouts: their rewards, and the advantages that it trained on."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from tracegym.core.noun import Noun


class Member(Noun):
    #: Its trajectory's. None once that is deleted.
    id: str | None
    #: The verifier's, as the trainer had it. A later label does not change it.
    outcome: float | None = None
    #: None if it lacks one of the rewards, and so was left out.
    reward: float | None = None
    advantage: float | None = None
    #: The advantage of each step's tokens. None for a step that had none to learn from.
    steps: list[float | None] = []


class ScoredGroup(Noun):
    members: list[Member]
    #: Of the rewards.
    mean: float | None = None
    deviation: float | None = None


@runtime_checkable
class GroupListener(Protocol):
    """A step listener that is told of each step's groups too, just before its metrics."""

    def groups(self, step: int, groups: Sequence[ScoredGroup]) -> None: ...
