"""What a side is asked to do, and what it reports back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tracegym.core.settings import GRPOSettings, SFTSettings
from tracegym.core.trajectory import Task, Trajectory
from tracegym.rollouts.session import Limits

Ids = tuple[int, ...]
#: The replies to give to each prompt, one for each time that it comes.
Script = dict[Ids, list[Ids]]


@dataclass(frozen=True)
class SFTJob:
    model: str
    traces: Sequence[Trajectory]
    settings: SFTSettings
    #: Start from the LoRA weights that both sides draw alike, so that gradients can be compared.
    fixed_weights: bool = False
    #: Also time torch's kernels, which slows the rest a little.
    profiled: bool = False


@dataclass(frozen=True)
class GRPOJob:
    model: str
    tasks: Sequence[Task]
    settings: GRPOSettings
    limits: Limits
    agent: str
    update: bool = True
    #: Replaces sampling, and fixes the LoRA weights. The tools and the verifier still run.
    script: Script | None = None
    #: Adds a little noise to each reward, so that no group can be skipped for having equal ones.
    all_mixed: bool = False
    profiled: bool = False


@dataclass(frozen=True)
class Group:
    """Rollouts behind one prompt. Every other one is right."""

    prompt: list[int]
    replies: list[list[int]]

    @property
    def rewards(self) -> list[float]:
        return [float(at % 2) for at in range(len(self.replies))]


@dataclass(frozen=True)
class LargeJob:
    """On random weights."""

    config: Any
    settings: GRPOSettings
    #: One for each update, of which the first is not timed.
    groups: Sequence[Group] = ()
    #: For each round of sampling, of which the first is not timed: the prompts, and how long each reply is.
    rounds: Sequence[tuple[Sequence[str], int]] = ()


@dataclass(frozen=True)
class Rollout:
    task: str
    sampled: Ids
    solved: bool


@dataclass(frozen=True)
class Work:
    """Time, and the tokens fed through the network in it, padding and rejected drafts included."""

    seconds: float
    tokens: int
    #: By the formula in `machine.flops`. Only tracegym reports it.
    flops: float = 0.0
    #: Attention's, where it is counted.
    attention_flops: float = 0.0
    #: Of a profiled job: the part of `seconds` that torch's products and attention took.
    kernel_seconds: float = 0.0


@dataclass(frozen=True)
class Outcome:
    whole: Work
    #: The part of `whole` that made the rollouts.
    sampling: Work | None = None
    rollouts: Sequence[Rollout] = ()
    #: Of the first update, if there was one.
    loss: float | None = None
    grad_norm: float | None = None
    #: The time of each update by itself. Only the peer reports it.
    update_seconds: Sequence[float] = ()
    #: The most bytes that tensors took on a GPU.
    peak: int = 0
