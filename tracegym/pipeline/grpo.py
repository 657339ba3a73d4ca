"""`train grpo`: a model learns from a benchmark's rewards, with the agent in the loop."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import Field, field_serializer, field_validator

from tracegym.core.checkpoint import Checkpoint, Stage
from tracegym.core.episode import StoreSpec
from tracegym.core.errors import InputError, about
from tracegym.core.registry import registry
from tracegym.core.rewards import open_rewards
from tracegym.core.settings import GRPOSettings, StepListener
from tracegym.core.system.references import name_of
from tracegym.pipeline.agents import BenchmarkSpec, Setup
from tracegym.pipeline.models import Location, check_access
from tracegym.pipeline.resuming import FREE_IN_TRAINING, inputs_hash
from tracegym.pipeline.training import (
    RoundOptions,
    Training,
    check_processes,
    check_rounds,
    on_first_rank,
    with_journal,
)
from tracegym.rollouts.runner import Runner

if TYPE_CHECKING:
    from tracegym.trainers.journal import Journal
    from tracegym.trainers.policy import Policy


class GRPOOptions(GRPOSettings, RoundOptions):
    """The flags of `tracegym train grpo`."""

    rewards: dict[Any, Any] = Field(
        default={"binary": None},
        description="Plugins, composite or file.py:function, with weights or options.",
    )
    trainer: str = Field(default="grpo", description="A trainer plugin.")

    @field_validator("rewards", mode="before")
    @classmethod
    def _names_alone(cls, given: Any) -> Any:
        if given is None or isinstance(given, Mapping):
            return dict(given or cls.model_fields["rewards"].default)
        named: dict[str, Any] = {}
        for each in given if isinstance(given, list | tuple) else str(given).split(","):
            named |= each if isinstance(each, dict) else {str(each).strip(): None}
        return named

    @field_serializer("rewards")
    def _by_name(self, given: dict[Any, Any]) -> dict[str, Any]:
        return {key if isinstance(key, str) else name_of(key): choice for key, choice in given.items()}


def check(benchmark: BenchmarkSpec, options: GRPOOptions, student: str | None = None) -> Setup:
    with about("rewards"):
        if not any(options.rewards):
            raise InputError("It names no reward. Write binary, or leave it out.")
        for name, choice in options.rewards.items():
            with about(str(name)):
                open_rewards({name: choice}, load=False)
    setup = check_rounds(benchmark, options, student)
    with about("trainer"):
        registry().load("trainer", options.trainer)
    return setup


@on_first_rank
def train_grpo(
    model: Location,
    benchmark: BenchmarkSpec,
    *,
    out: Location,
    store: StoreSpec | None = None,
    resume: bool = False,
    log: Collection[str] = (),
    on_step: StepListener | None = None,
    **options: Any,
) -> Checkpoint:
    """Improve a model on a benchmark's train split. `options` are the flags of `tracegym train grpo`.

    `rewards` gives each reward its weight or its options; left out, it is {"binary": 1}.
    """
    chosen = GRPOOptions(**options)
    check_processes(chosen, chosen.trainer)
    training = Training("grpo", model, out, resume, log, on_step)
    setup, settings = check(benchmark, chosen, training.name), chosen.part(GRPOSettings)
    check_access(chosen)
    trainer, (weights, rewards) = registry().load("trainer", chosen.trainer), open_rewards(chosen.rewards)

    def train(policy: "Policy", runner: Runner, journal: "Journal") -> Stage:
        more = with_journal(trainer, journal)
        stage: Stage = trainer(policy, runner, weights, settings, chosen.difficulty, **more)
        return stage

    rewarded = weights, list(chosen.rewards.values())
    inputs = inputs_hash(
        chosen.on(setup.benchmark), [model], setup.name, rewarded, free=(*FREE_IN_TRAINING, "rewards")
    )
    built_in = chosen.trainer == "grpo"
    return training.in_rounds(
        setup, chosen, settings, store, inputs, train, weights, rewards, built_in=built_in
    )
