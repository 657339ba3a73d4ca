"""`train_grpo`, and the way from a model to a checkpoint folder that all training takes."""

import inspect
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracegym.app.agents import AgentSettings, BenchmarkSpec, Setup
from tracegym.app.destinations import check_folder
from tracegym.app.running import check_store, recording_to
from tracegym.core.checkpoint import FILE, Checkpoint, Stage
from tracegym.core.episode import StoreSpec
from tracegym.core.errors import InputError
from tracegym.core.protocols import Reward
from tracegym.core.registry import registry
from tracegym.core.selection import draw_tasks
from tracegym.core.specs import full_model_spec
from tracegym.core.training import GRPOSettings, TrainSettings

if TYPE_CHECKING:
    from tracegym.trainers.policy import Policy

Location = str | os.PathLike[str]


def train_grpo(
    model: Location,
    benchmark: BenchmarkSpec,
    *,
    out: Location,
    store: StoreSpec | None = None,
    rewards: Mapping[str, float] | None = None,
    **options: Any,
) -> Checkpoint:
    """Improve a model on a benchmark's train split. `options` are the flags of `tracegym train grpo`.

    `rewards` gives a weight to each reward plugin; left out, it is {"binary": 1}.
    """
    episodes = AgentSettings(
        **{name: options.pop(name) for name in AgentSettings.model_fields.keys() & options}
    )
    settings, weights = GRPOSettings(**options), dict(rewards or {"binary": 1.0})
    run = TrainingRun(model, out)
    for name, weight in weights.items():
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise InputError(f"The weight of the reward {name} is {weight!r}. Give a number.")
    functions = {name: _reward(name) for name in weights}
    setup = Setup(benchmark, episodes, training=True)
    for split in ("train", "validation") if settings.validation_tasks else ("train",):
        setup.check(next(draw_tasks(setup.benchmark, split, settings.seed, episodes.difficulty)))
    check_store(store)
    train = registry().load("trainer", "grpo")
    policy = run.load(settings)
    runner = setup.runner(policy.model, rewards=functions)
    with recording_to(store) as sink:
        stage = train(policy, replace(runner, sink=sink), weights, settings, episodes.difficulty)
    chosen = episodes.model_dump(include={"agent", "keep", "live_tools", "verifier"})
    named = {"benchmark": setup.name} | {name: value for name, value in chosen.items() if value}
    return run.save(policy, stage.model_copy(update={"data": named | stage.data}))


def trainable_name(model: Location) -> str:
    """The id or folder of an `hf:` model. Any other is refused."""
    backend, _, name = full_model_spec(model).partition(":")
    if backend != "hf":
        raise InputError(f"{model} has no weights to train here. Give a Hugging Face id or folder.")
    return name


class TrainingRun:
    """Checks the model's spec and the destination at once. torch is imported only by `load`."""

    def __init__(self, model: Location, out: Location) -> None:
        self._name = trainable_name(model)
        self._out, source = Path(out), Path(self._name).expanduser()
        check_folder(self._out, ("config.json", "README.md", FILE))
        self._earlier = (
            Checkpoint.read(source) if (source / FILE).exists() else Checkpoint(base_model=self._name)
        )

    def load(self, settings: TrainSettings) -> "Policy":
        from tracegym.trainers.policy import Policy

        return Policy.load(self._name, settings)

    def save(self, policy: "Policy", stage: Stage) -> Checkpoint:
        from tracegym.trainers.export import save

        checkpoint = Checkpoint(base_model=self._earlier.base_model, recipe=[*self._earlier.recipe, stage])
        save(policy, checkpoint, self._out)
        return checkpoint


def _reward(name: str) -> Reward:
    function: Reward = registry().load("reward", name)
    try:
        inspect.signature(function).bind("trajectory", "environment")
    except TypeError as error:
        raise InputError(f"The reward {name} must be a function of (trajectory, environment).") from error
    return function
