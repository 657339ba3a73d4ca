"""What every row is given: the two sides, the recipe and the size of the run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from perf.demo import Recipe
from perf.sides import Side
from tracegym.core.chat import ChatFormat
from tracegym.core.settings import TrainSettings

if TYPE_CHECKING:
    from perf.machine import Machine

Settings = TypeVar("Settings", bound=TrainSettings)


@dataclass(frozen=True)
class Bench:
    ours: Side
    peer: Side
    recipe: Recipe
    repeats: int = 2
    scale: float = 1.0
    #: An SFT checkpoint on the demo's puzzles. Left out, `recipe` trains one, which is kept under `cache`.
    checkpoint: Path | None = None
    #: The peer's way of batching, and of sampling. Left out, each is found by trial.
    batching: str | None = None
    generation: str | None = None
    precision: str = "auto"
    cache: Path = Path(__file__).resolve().parent.parent / "runs" / "perf"

    def scaled(self, full: int, least: int = 1) -> int:
        return max(round(full * self.scale), least)

    @cached_property
    def machine(self) -> "Machine":
        machine: Machine = self.ours("perf.ours:machine", self.precision)
        return machine

    def settings(self, given: Settings, **changes: object) -> Settings:
        """With the precision spelt out, so that both sides have the same."""
        return given.model_copy(update={"precision": self.machine.precision} | changes)

    def matmul_rates(self) -> dict[str, float]:
        rates: dict[str, float] = self.ours("perf.machine:matmul_rates", self.machine, 0.4 * self.scale)
        return rates


def chat_format(model: str) -> ChatFormat:
    from transformers import AutoTokenizer

    return ChatFormat(AutoTokenizer.from_pretrained(model))
