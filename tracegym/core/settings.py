"""The settings of the sampler and the built-in trainers. Reading them needs no torch."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from tracegym.core.noun import Settings

#: Told of each update: the trainer's name, the step from 1, and its metrics.
StepListener = Callable[[str, int, Mapping[str, float]], None]
_LEARN_SECRETS = "Learn keys, passwords and e-mail addresses as they are, and not made-up stand-ins for them."


def _variables(given: Any) -> Any:
    try:
        given = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise ValueError('write a JSON object, such as {"enable_thinking": false}') from None
    if isinstance(given, Mapping):
        from tracegym.core.chat.variables import check_names

        check_names(map(str, given))
    return given


#: For a chat template. A flag gives them as JSON.
TemplateVariables = Annotated[dict[str, JsonValue] | None, BeforeValidator(_variables)]


class SamplerSettings(Settings):
    """Where episodes run and their replies are sampled, and how many at once."""

    concurrency: int = Field(default=64, ge=1, le=4096, description="Episodes at once.")
    context: int | None = Field(
        default=None,
        ge=2,
        description="Tokens in a call's prompt and reply. Left out: the model's own limit.",
    )
    ray: str | None = Field(default=None, description="Run episodes on Ray: local, or a cluster's address.")
    vllm: str | None = Field(
        default=None, description="Sample with vLLM: start, or the URLs of your servers, with commas between."
    )
    vllm_gpus: int = Field(
        default=0, ge=0, description="GPUs for the vLLM that is started, after the trainer's. 0 shares one."
    )
    vllm_memory: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Its share of a GPU. Left out: 0.9 of its own, 0.4 of a shared one.",
    )
    vllm_command: str = Field(default="vllm serve", description="Starts it. May hold more of vLLM's flags.")


class TrainSettings(Settings):
    lora_rank: int = Field(default=16, ge=0, description="The rank of LoRA; 0 trains the full weights.")
    lora_scale: float = Field(
        default=2.0, gt=0, description="LoRA's alpha over its rank. A larger one learns more in few updates."
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        default="auto", description="auto is bf16 where the GPU or processor has it, otherwise fp32."
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds the weights, the data and the samples.")
    deterministic: bool = Field(
        default=False, description="The same weights to the bit on one machine, with one episode at a time."
    )
    gpus: int = Field(
        default=1, ge=1, le=1024, description="Train on this many GPUs, with a process on each."
    )
    parallel: Literal["ddp", "fsdp"] = Field(
        default="ddp", description="ddp gives each GPU the whole model; fsdp gives each a share of it."
    )
    qlora: bool = Field(default=False, description="Hold the frozen weights in 4 bits, for one small GPU.")
    chat_template_kwargs: TemplateVariables = Field(
        default=None,
        description='For the chat template, as in {"enable_thinking": false}. The checkpoint keeps them.',
    )

    @model_validator(mode="after")
    def _qlora_can_work(self) -> Self:
        if self.qlora and not self.lora_rank:
            raise ValueError("qlora trains a LoRA, so lora_rank cannot be 0")
        if self.qlora and self.parallel == "fsdp":
            raise ValueError("4-bit weights cannot be shared out by fsdp, so leave out one of the two")
        return self


class SFTSettings(TrainSettings):
    learning_rate: float | None = Field(
        default=None, gt=0, description="The peak rate. Left out: 5e-4 with LoRA, 2e-5 with full weights."
    )
    epochs: int = Field(default=2, ge=1, description="Passes over the trajectories.")
    batch_size: int = Field(default=4, ge=1, description="Trajectories in an update.")
    max_length: int = Field(default=8192, ge=2, description="A step with more tokens is dropped and counted.")
    min_score: float = Field(default=1.0, description="A scored trajectory below this is left out.")
    scored_only: bool = Field(default=False, description="Leave out trajectories that have no score.")
    agent: list[str] = Field(default=[], description="Only the steps of this agent or role. May be repeated.")
    tag: list[str] = Field(
        default=[], description="Only runs with this tag, as NAME=VALUE. Repeat it: all names, any of a name."
    )
    since: str | None = Field(default=None, description="Only runs begun from this ISO date or time, in UTC.")
    until: str | None = Field(
        default=None, description="Only runs begun before this ISO time, or by the end of this date, in UTC."
    )
    hold_out: bool = Field(
        default=True, description="Leave out the validation and test tasks of store:. Off for a final model."
    )
    learn_secrets: bool = Field(default=False, description=_LEARN_SECRETS)

    @field_validator("tag", mode="before")
    @classmethod
    def _as_pairs(cls, given: Any) -> Any:
        return [f"{name}={value}" for name, value in given.items()] if isinstance(given, Mapping) else given

    @field_validator("tag")
    @classmethod
    def _names_and_values(cls, given: list[str]) -> list[str]:
        if not all("=" in each for each in given):
            raise ValueError("write each as NAME=VALUE")
        return given

    @field_validator("since", "until", mode="before")
    @classmethod
    def _iso(cls, given: Any) -> Any:
        text = given.isoformat() if isinstance(given, date) else given
        if isinstance(text, str):
            _moment(text := text.strip())
        return text

    @property
    def tags(self) -> dict[str, list[str]]:
        """For each name, the values of which a run must have one."""
        pairs = [each.partition("=") for each in self.tag]
        return {name: [value for other, _, value in pairs if other == name] for name, _, _ in pairs}

    @property
    def period(self) -> tuple[float, float]:
        """In seconds since the epoch. The end is not part of it."""
        start = _moment(self.since) if self.since else -math.inf
        return start, _moment(self.until, whole_day=True) if self.until else math.inf

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (5e-4 if self.lora_rank else 2e-5)


class RoundSettings(TrainSettings):
    """What GRPO and DAgger share: both go round between running episodes and learning from them."""

    learning_rate: float | None = Field(default=None, gt=0)
    steps: int = Field(default=20, ge=1, description="Rounds of rollouts and learning.")
    token_budget: int | None = Field(
        default=None, ge=1, description="End sooner, at this many token passes: 1 to sample one, 2 to train."
    )
    tasks_per_step: int = Field(default=8, ge=1, description="Tasks in a round.")
    temperature: float = Field(default=1.0, gt=0, description="For the rollouts.")
    validation_tasks: int = Field(
        default=0, ge=0, description="Keep the weights that solve most of this many validation tasks."
    )
    validate_every: int = Field(
        default=5, ge=1, description="Rounds between validations. Alone, it takes 32 tasks."
    )
    curriculum: Literal["none", "fixed", "adaptive"] = Field(
        default="none", description="fixed goes through the tiers in order; adaptive follows the model."
    )
    stages: list[str] = Field(
        default=[], description="A fixed stage as TIERS:STEPS, such as 2,3:10. Repeated, they set --steps."
    )
    mastery: float = Field(
        default=0.75, gt=0, le=1, description="Adaptive: the solve rate that opens a tier."
    )
    revisit: float = Field(default=0.2, ge=0, lt=1, description="Adaptive: the least share for lower tiers.")

    @field_validator("stages", mode="before")
    @classmethod
    def _stages_as_text(cls, given: Any) -> Any:
        return [_stage_text(each) for each in (given if isinstance(given, list | tuple) else [given])]

    @model_validator(mode="after")
    def _implied(self) -> Self:
        """An option of a curriculum, or of validation, turns it on."""
        given = self.model_fields_set
        if self.stages:
            if "curriculum" in given and self.curriculum != "fixed":
                raise ValueError("stages are for a fixed curriculum, so leave out one of the two")
            vars(self).update(curriculum="fixed", steps=sum(steps for _, steps in self.schedule))
        elif given & {"mastery", "revisit"} and "curriculum" not in given:
            vars(self).update(curriculum="adaptive")
        if "validate_every" in given and "validation_tasks" not in given:
            vars(self).update(validation_tasks=32)
        return self

    @property
    def schedule(self) -> list[tuple[list[int], int]]:
        """The tiers and the steps of each of `stages`."""
        pairs = [each.split(":") for each in self.stages]
        return [([int(tier) for tier in tiers.split(",")], int(steps)) for tiers, steps in pairs]

    def tiers(self, difficulty: Collection[int]) -> list[int]:
        """All that are trained on: those of the stages, or else `difficulty`."""
        return sorted({tier for tiers, _ in self.schedule for tier in tiers} or difficulty)

    @property
    def peak_rate(self) -> float:
        raise NotImplementedError


class DAggerSettings(RoundSettings):
    learning_rate: float | None = Field(
        default=None, gt=0, description="The peak rate. Left out: 3e-4 with LoRA, 1e-5 with full weights."
    )
    batch_size: int = Field(default=4, ge=1, description="Corrected episodes in an update, at most.")
    max_mistakes: int | None = Field(
        default=None,
        ge=1,
        description="Learn an episode only up to this many disagreements with the teacher.",
    )
    teacher_prompt: str | None = Field(
        default=None, description="A system prompt that only the teacher gets, in place of the agent's."
    )
    learn_secrets: bool = Field(default=False, description=_LEARN_SECRETS)

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (3e-4 if self.lora_rank else 1e-5)


class GRPOSettings(RoundSettings):
    learning_rate: float | None = Field(
        default=None, gt=0, description="The peak rate. Left out: 6e-5 with LoRA, 2e-6 with full weights."
    )
    rollouts: int = Field(default=8, ge=2, description="Attempts at each task.")
    updates_per_step: int = Field(default=1, ge=1, description="Updates on each round's rollouts.")
    loss_type: Literal["grpo", "dr_grpo", "dapo"] = Field(
        default="dapo", description="How tokens are weighted."
    )
    beta: float = Field(default=0.0, ge=0, description="The weight of the KL term.")
    epsilon: float = Field(default=0.2, gt=0, description="How far below 1 the ratio is clipped.")
    epsilon_high: float = Field(default=0.2, gt=0, description="How far above 1 the ratio is clipped.")
    importance_cap: float = Field(
        default=2.0, ge=1, description="With vLLM or overlap: the largest importance weight of a token."
    )
    overlap: Literal["auto", "on", "off"] = Field(
        default="auto",
        description="Run the next step's rollouts during an update. auto: if the trainer idles.",
    )
    advantages: Literal["group", "tree"] = Field(
        default="group", description="tree credits only the tokens at which a task's rollouts part."
    )
    scale_rewards: bool = Field(default=True, description="Divide advantages by their group's deviation.")

    @field_validator("overlap", mode="before")
    @classmethod
    def _on_or_off(cls, given: Any) -> Any:
        """YAML reads both words as booleans."""
        return ("on" if given else "off") if isinstance(given, bool) else given

    @model_validator(mode="after")
    def _overlap_can_work(self) -> Self:
        if self.overlap == "on" and self.deterministic:
            raise ValueError(
                "with overlap, timing decides what a step learns from, so leave out deterministic"
            )
        return self

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (6e-5 if self.lora_rank else 2e-6)


def _stage_text(given: Any) -> str:
    if isinstance(given, Mapping) and given.keys() == {"difficulty", "steps"}:
        tiers = given["difficulty"]
        given = f"{','.join(map(str, tiers)) if isinstance(tiers, list | tuple) else tiers}:{given['steps']}"
    text = "".join(str(given).split())
    if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*:[1-9][0-9]{0,6}", text):
        raise ValueError("write each as TIERS:STEPS, such as 2,3:10, or as {difficulty: [2, 3], steps: 10}")
    return text


def _moment(text: str, whole_day: bool = False) -> float:
    """A time with no offset is in UTC. With `whole_day`, a date alone means the midnight that ends it."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("write an ISO date or time, as 2025-03-31 or 2025-03-31T09:00+02:00") from None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    with suppress(ValueError):
        date.fromisoformat(text)
        return seconds + whole_day * 24 * 3600
    return seconds
