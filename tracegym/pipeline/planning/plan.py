"""`plan`: the memory that a recipe needs, from its model's config alone."""

import os
from importlib.util import find_spec

from tracegym.core.errors import InputError
from tracegym.core.registry import registry
from tracegym.pipeline.models import trainable_name
from tracegym.pipeline.planning.report import Cache, Plan
from tracegym.pipeline.recipe.check import check_keys
from tracegym.pipeline.recipe.settings import RecipeSpec, locating_faults, read_recipe


def plan(
    recipe: RecipeSpec,
    gpu: str | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
) -> Plan:
    """Estimate each stage's peak on this machine, or on `gpu`: a card such as H100, or a size such as 24GB.

    `model` replaces the recipe's. No weights are read, and the benchmark is not opened.
    """
    recipe, document = read_recipe(recipe)
    with locating_faults(recipe, document):
        check_keys(recipe)
    name = trainable_name(recipe.model if model is None else model)
    if not (find_spec("torch") and find_spec("transformers")):
        raise InputError(
            "plan reads the model with torch and transformers, though it needs no GPU. "
            'In tracegym\'s checkout, run: pip install ".[train]"'
        )
    registry().load("model", "hf")  # names the cause, if they cannot be imported
    from tracegym.pipeline.planning import devices, remedies, sampling, shape, stages

    device = devices.this_machine() if gpu is None else devices.named(gpu)
    estimate = stages.Estimate(recipe, found := shape.read_shape(name), device)
    needs, problems = list(estimate.needs()), estimate.problems()
    context = estimate.context(recipe.grpo or recipe.dagger or recipe.eval)
    rollouts = recipe.grpo.rollouts if recipe.grpo else 1
    one = sampling.sequence_bytes(found, context, 2 if device.bf16 else 4)
    return Plan(
        model=name,
        parameters=found.parameters,
        layers=found.kinds,
        device=device.name,
        gpus=estimate.gpus if device.kind == "cuda" else 0,
        kv_cache=Cache(context=context, sequence=one, group_size=rollouts, group=rollouts * one),
        stages=needs,
        fits=not problems,
        problems=problems,
        remedies=remedies.remedies(estimate) if problems else [],
        warnings=list(stages.cautions(estimate, needs)),
    )
