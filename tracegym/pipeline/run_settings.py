"""The options of `collect`, `synth` and `eval`."""

from typing import Any

from pydantic import Field, field_validator

from tracegym.core.errors import InputError
from tracegym.core.noun import Settings
from tracegym.pipeline.agents import AgentSettings

#: These say only where and when work runs, so a run may be resumed with others.
WHERE = {"ray", "vllm", "vllm_gpus", "vllm_memory", "vllm_command", "gpus", "parallel", "overlap"}
#: These change how much of a run is done, and how fast, but no episode of it.
FREE_TO_CHANGE = {"tasks", "attempts", "concurrency", "max_cost", "input_price", "output_price", *WHERE}


def deciding(settings: Settings, *free: str) -> dict[str, Any]:
    """The settings that identify a run, but for the `free` ones.

    Keys that older runs lack count only away from their defaults, so that those runs still resume.
    """
    later = {"context", "qlora", "importance_cap", "token_budget", "step_weight", "teacher", "lora_scale"}
    unused = later - settings.model_dump(exclude_defaults=True).keys()
    return settings.model_dump(exclude={*WHERE, *unused, *free})


class SpendingSettings(Settings):
    max_cost: float | None = Field(
        default=None, gt=0, description="Stop at this many dollars, counted over all sittings of the run."
    )
    input_price: float | None = Field(
        default=None, ge=0, description="Dollars for a million input tokens. Left out: litellm's price."
    )
    output_price: float | None = Field(default=None, ge=0, description="The same for output tokens.")

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**values)
        if (self.input_price is None) != (self.output_price is None):
            raise InputError("Give both --input-price and --output-price, in dollars for a million tokens.")

    @property
    def prices(self) -> tuple[float, float] | None:
        if self.input_price is None or self.output_price is None:
            return None
        return self.input_price, self.output_price


class CollectSettings(SpendingSettings, AgentSettings):
    tasks: int | None = Field(
        default=None, ge=1, description="How many tasks to run. Left out: 100, or a finite split whole."
    )
    attempts: int = Field(default=1, ge=1, le=1024, description="Episodes for each task.")
    split: str = Field(default="train", description="train, validation or test.")
    seed: int = Field(default=0, description="Seeds the tasks and the samples.")
    temperature: float | None = Field(default=None, ge=0, description="Left out: the model's own.")
    system_prompt: str | None = Field(
        default=None, description="Left out: a checkpoint's evolved prompt, or else the benchmark's."
    )
    evolved_prompt: bool = Field(
        default=True, description="Use the checkpoint's evolved prompt, if it has one."
    )
    keep_solved: bool = Field(default=False, description="Store only verified solves, without duplicates.")
    redact: bool = Field(
        default=False, description="Keep keys, passwords and e-mail addresses out of the store."
    )
    redact_pattern: list[str] = Field(
        default=[], description="Also redact what this regular expression matches. May be repeated."
    )

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**values)
        if self.redact_pattern:
            from tracegym.recorders.redaction import Redactor

            Redactor(self.redact_pattern)  # a bad pattern is refused before a model is loaded

    @field_validator("redact_pattern", mode="before")
    @classmethod
    def _patterns(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given or []

    @property
    def redacts(self) -> bool:
        return self.redact or bool(self.redact_pattern)


class SynthSettings(CollectSettings):
    keep_solved: bool = True
    evolved_prompt: bool = False


class EvalSettings(CollectSettings):
    split: str = Field(default="test", description="train, validation or test.")
    temperature: float | None = Field(default=0.0, ge=0, description="0 is greedy.")
    reviewer: str | None = Field(
        default=None, description="A model that reads the calls so far, and revises the prompt between steps."
    )
