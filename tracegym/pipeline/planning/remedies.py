"""Searches for the fewest changes with which a recipe fits. Each is tried on the same estimate."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice, product
from typing import Any

from tracegym.core.errors import InputError
from tracegym.pipeline.planning.devices import CARDS, named
from tracegym.pipeline.planning.report import Remedy
from tracegym.pipeline.planning.stages import Estimate
from tracegym.pipeline.recipe.check import check_keys
from tracegym.pipeline.recipe.settings import Recipe

Changes = dict[str, Any]
_SECTIONS = ("sft", "dagger", "grpo", "evolve", "eval")
_MOST, _SHORTEST = 4, 1024


def changed(recipe: Recipe, changes: Changes) -> Recipe:
    """Keys are as in `context` and `sft.max_length`."""
    for place, value in changes.items():
        section, _, key = place.rpartition(".")
        update = (
            {section: getattr(recipe, section).model_copy(update={key: value})} if section else {key: value}
        )
        recipe = recipe.model_copy(update=update)
    return recipe


def remedies(estimate: Estimate) -> list[Remedy]:
    """Those that need no more GPUs come first, then those that do, and then another card."""
    if estimate.device.kind != "cuda":
        return [*_search(estimate), *islice(_cards(estimate), 1)]
    count = min(estimate.gpus, estimate.device.count or estimate.gpus)
    same = _search(replace(estimate, device=replace(estimate.device, count=count)))
    more = sorted((each for each in _search(estimate) if each.gpus > count), key=lambda each: each.gpus)
    return [*same, *more[:1], *islice(_cards(estimate), 1)]


def _search(estimate: Estimate) -> list[Remedy]:
    """None holds a change that it could do without."""
    levers, found = [each for each in _levers(estimate) if each], dict[frozenset[int], Remedy]()
    for size in range(1, len(levers) + 1):
        for chosen in map(frozenset, combinations(range(len(levers)), size)):
            if len(found) < _MOST and not any(each <= chosen for each in found):
                for parts in product(*(levers[at] for at in sorted(chosen))):
                    if remedy := _tried(estimate, {key: part[key] for part in parts for key in part}):
                        found[chosen] = remedy
                        break
        if found and size >= 2:
            break
    return list(found.values())


def _cards(estimate: Estimate) -> Iterator[Remedy]:
    """From the smallest on. A machine that has a GPU is taken to keep its own memory."""
    host = estimate.device.host if estimate.device.kind == "cuda" else None
    for card in map(named, CARDS):
        if card.bf16 and not replace(estimate, device=replace(card, host=host)).problems():
            yield Remedy(gpu=card.name, gpus=estimate.gpus)


def _tried(estimate: Estimate, changes: Changes) -> Remedy | None:
    after = replace(estimate, recipe=changed(estimate.recipe, changes))
    try:
        check_keys(after.recipe)
    except InputError:
        return None
    if after.problems():
        return None
    return Remedy(changes=changes, gpus=after.gpus if after.device.kind == "cuda" else 0)


def _levers(estimate: Estimate) -> Iterator[list[Changes]]:
    """Each way to change the recipe, in steps from the mildest on."""
    recipe, device = estimate.recipe, estimate.device

    def steps(*wanted: Changes) -> list[Changes]:
        return [changes for each in wanted if (changes := _placed(recipe, each))]

    longest = max(estimate.context(each) for name in _SECTIONS if (each := getattr(recipe, name)))
    lengths = [1 << power for power in range(24, 0, -1) if _SHORTEST <= 1 << power < longest]
    yield [_shortened(estimate, length) for length in lengths]
    trainers = [recipe.options(each) for each in recipe.trainings.values()]
    yield steps({"lora_rank": 16}) if any(not 0 < each.lora_rank <= 16 for each in trainers) else []
    yield steps({"precision": "auto"})
    yield steps({"qlora": True}) if device.kind == "cuda" else steps({"gpus": 1})
    if device.kind == "cuda":
        counts = [count for count in (2, 4, 8) if count <= (device.count or count)]
        yield steps({"gpus": 1, "parallel": "ddp"}, *({"gpus": each, "parallel": "fsdp"} for each in counts))
        if recipe.options(recipe.grpo or recipe.dagger or recipe.eval).vllm in (None, "start"):
            whole = {"vllm_memory": 0.9} if any(each.vllm_memory for each in estimate.episodes) else {}
            own = ({"vllm": "start", "vllm_gpus": count, **whole} for count in (1, *counts))
            shared = ({"vllm": "start", "vllm_gpus": 0, "vllm_memory": tenths / 10} for tenths in (3, 5, 6))
            yield steps(*shared, *own, {"vllm": None})


def _shortened(estimate: Estimate, length: int) -> Changes:
    recipe = estimate.recipe
    sections = {name: each for name in _SECTIONS if (each := getattr(recipe, name))}
    return {
        "sft.max_length" if name == "sft" else f"{name}.context" if section.context else "context": length
        for name, section in sections.items()
        if estimate.context(section) > length
    }


def _placed(recipe: Recipe, wanted: Changes) -> Changes:
    """Each value at the top of the recipe, and in the sections that would not take it from there."""
    changes: Changes = {}
    for key, value in wanted.items():
        for name in _SECTIONS:
            section = getattr(recipe, name)
            if section and dict(recipe.options(section)).get(key, value) != value:
                inherits = key in Recipe.model_fields and key not in section.model_fields_set
                changes[key if inherits else f"{name}.{key}"] = value
    return changes
