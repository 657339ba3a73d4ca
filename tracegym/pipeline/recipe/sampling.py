"""Checks the `vllm` settings of each stage of a recipe against the weights that the stage samples."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tracegym.core.errors import InputError
from tracegym.core.settings import GRPOSettings, RoundSettings
from tracegym.core.specs import full_model_spec
from tracegym.engine.vllm.checks import START, check_machine, check_settings
from tracegym.pipeline.agents import AgentSettings
from tracegym.pipeline.recipe.settings import Recipe
from tracegym.pipeline.training import trainable_name


class Sampled(NamedTuple):
    """A stage that runs episodes."""

    name: str
    #: Where the recipe gives it its `vllm`, or else its section.
    keys: tuple[str, ...]
    settings: AgentSettings
    #: Its model's spec. None for weights that the run has yet to make.
    model: str | None


def stages_sampled(recipe: Recipe) -> Iterator[Sampled]:
    first = next(iter(recipe.trainings), "evolve")
    models = {
        "collect": recipe.collect.model,
        **{name: recipe.model if name == first else None for name in ("dagger", "grpo", "evolve")},
        "eval": None,
    }
    for name, model in models.items():
        if section := getattr(recipe, name):
            given = "vllm" in section.model_fields_set
            keys = (name, "vllm") if given else ("vllm",) if recipe.vllm else (name,)
            yield Sampled(name, keys, recipe.narrowed(section, AgentSettings), model)


def check_sampling(recipe: Recipe, stage: Sampled) -> None:
    """What is wrong on any machine."""
    check_settings(stage.settings, _training(recipe, stage))
    if stage.model is None and stage.settings.vllm not in (None, START):
        raise InputError(
            f"Your server cannot have the weights that {stage.name} samples, since this run makes them. "
            "Write `vllm: start`. A URL can go under collect, for its teacher, or under the first stage "
            "that trains, which is grpo with `sft: off`."
        )


def check_servers(recipe: Recipe, is_finished: Callable[[str], bool]) -> None:
    """What is wrong on this machine. A recipe that is only validated may be meant for another."""
    for stage in stages_sampled(recipe):
        idle = stage.name == "collect" and (not recipe.sft or recipe.own_traces or is_finished("sft"))
        if stage.name == "eval":
            idle = is_finished(f"evaluating {'evolve' if recipe.evolve else [*recipe.trainings][-1]}")
        if not stage.settings.vllm or idle or is_finished(stage.name):
            continue
        if (spec := full_model_spec(stage.model or recipe.model)).startswith("hf:"):
            try:
                check_machine(trainable_name(spec), stage.settings, _training(recipe, stage))
            except InputError as error:
                raise InputError(f"{'.'.join(stage.keys)}: {error}") from None


def _training(recipe: Recipe, stage: Sampled) -> RoundSettings | None:
    section = recipe.trainings.get(stage.name)
    return (
        recipe.narrowed(section, GRPOSettings if stage.name == "grpo" else RoundSettings) if section else None
    )
