"""Replaces a benchmark's system prompt, and tells which one an evolved prompt replaces."""

import copy
from itertools import takewhile

from tracegym.core.benchmark import Benchmark
from tracegym.core.checkpoint import Checkpoint, Stage
from tracegym.core.hashing import text_hash

#: An export has no text of the prompt that a search began with. Its stage's data has this hash of it.
EVOLVED_FROM = "evolved_from"


def with_system_prompt(benchmark: Benchmark, text: str) -> Benchmark:
    """A copy of the benchmark that gives `text` for every task."""
    # A copy and not a wrapper, so that it keeps its class and whatever else that offers.
    changed = copy.copy(benchmark)
    vars(changed).update(system_prompt=text, system_prompt_for=lambda task: text)
    return changed


def prompt_hash(text: str) -> str:
    """Frameworks join and indent a prompt's parts each in their own way, so white space does not count."""
    return text_hash("".join(text.split()))


def replaced_prompts(checkpoint: Checkpoint) -> set[str]:
    """The hashes of the prompts that its own was evolved from, over all searches since the last training."""
    searches = takewhile(lambda each: each.name == "evolve", reversed(checkpoint.recipe))
    return {*filter(None, map(evolved_from, searches))}


def evolved_from(stage: Stage) -> str | None:
    """The hash of the prompt that a search began with, if the stage is one that found a better."""
    if stage.name != "evolve":
        return None
    if EVOLVED_FROM in stage.data:
        return str(stage.data[EVOLVED_FROM])
    candidates = stage.data.get("candidates") or []
    if any(each["validation"] > candidates[0]["validation"] for each in candidates):
        return prompt_hash(candidates[0].get("prompt") or "")
    return None
