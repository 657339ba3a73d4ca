"""What `plan` answers. Sizes are in bytes."""

from typing import Any, Literal

from pydantic import Field, computed_field

from tracegym.core.noun import Noun

PARTS = ("weights", "gradients", "optimiser", "activations", "kv_cache", "overhead")


class Need(Noun):
    """The peak of one stage, on the fullest of the devices that it uses."""

    stage: Literal["sft", "dagger", "grpo", "rollouts", "eval", "evolve", "load", "save"]
    #: vllm is one GPU of the server that tracegym starts, and host the machine's own memory.
    place: Literal["gpu", "vllm", "host"]
    #: How many devices hold this much.
    devices: int = 1
    #: The longest sequence.
    tokens: int = 0
    weights: int = 0
    gradients: int = 0
    optimiser: int = 0
    activations: int = 0
    kv_cache: int = 0
    #: Libraries, and what the allocator cannot use.
    overhead: int = 0
    #: None for the host of a GPU that was only named.
    available: int | None = None
    detail: str = ""
    #: The part of the activations that is kept only because there is room for it.
    optional: int = Field(default=0, exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total(self) -> int:
        return sum(getattr(self, part) for part in PARTS)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fits(self) -> bool | None:
        return None if self.available is None else self.total <= self.available


class Cache(Noun):
    """Keys, values and recurrent state at the full context, if nothing is shared."""

    context: int
    sequence: int
    #: The rollouts of one task; 1 without GRPO.
    group_size: int
    group: int


class Remedy(Noun):
    """Changes with which every stage fits."""

    #: New values for the recipe's keys, such as {"sft.max_length": 4096}. None leaves a key out.
    changes: dict[str, Any] = {}
    #: Another card.
    gpu: str | None = None
    #: How many GPUs the recipe then uses.
    gpus: int


class Plan(Noun):
    model: str
    parameters: int
    #: How many layers are of each kind: full, sliding, recurrent.
    layers: dict[str, int]
    device: str
    #: How many GPUs the recipe uses.
    gpus: int
    kv_cache: Cache
    stages: list[Need]
    fits: bool
    #: Why it does not fit.
    problems: list[str]
    remedies: list[Remedy]
    warnings: list[str]


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f}"
