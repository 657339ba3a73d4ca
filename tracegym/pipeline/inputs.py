"""Hashes of what a long run reads, so that it takes up nothing that was made from other inputs."""

import inspect
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tracegym.core.benchmark import Benchmark, fingerprint_of
from tracegym.core.hashing import value_hash, weights_hash
from tracegym.core.registry import registry
from tracegym.core.specs import ModelSpec, full_model_spec, open_model
from tracegym.core.splits import content_hash
from tracegym.core.stored import Recordings
from tracegym.core.system.references import is_reference, load_reference
from tracegym.core.trajectory import Task
from tracegym.core.verifiers import Verifier, load_verifier
from tracegym.evaluation.provenance import code_hash
from tracegym.pipeline.agents import AgentSettings, Setup


def hash_of_tasks(benchmark: Benchmark, tasks: Iterable[Task]) -> str:
    def parts(task: Task) -> list[object]:
        found = [task.id, content_hash(task), task.choices, fingerprint_of(benchmark, task)]
        with suppress(Exception):  # the benchmark's code, whose faults an episode will report
            label = None if inspect.iscoroutinefunction(benchmark.label) else benchmark.label(task)
            return [*found, str(benchmark.system_prompt_for(task)), label]
        return [*found]

    return value_hash([value_hash(parts(task)) for task in tasks])


def verifier_of(setup: Setup, settings: AgentSettings) -> str | Verifier | None:
    """The one that was given, or else named for the store. None for the benchmark's own."""
    return settings.verifier or (
        setup.benchmark.verifier if isinstance(setup.benchmark, Recordings) else None
    )


def hash_of_code(setup: Setup, settings: AgentSettings) -> str:
    """Of the user's files that define the benchmark, the agent and the verifier."""
    named = verifier_of(setup, settings)
    verifier = load_verifier(named) if named else None
    parts = setup.benchmark, settings.agent, getattr(setup.agent, "function", setup.agent), verifier
    return value_hash(*map(code_hash, parts))


def hash_of_model(name: str) -> str:
    """A Hugging Face id stands for itself."""
    return weights_hash(folder) if (folder := local_folder(name)) else name


def hf_name(model: ModelSpec) -> str | None:
    full = full_model_spec(model) if isinstance(model, str | os.PathLike) else ""
    return full.removeprefix("hf:") if full.startswith("hf:") else None


def local_folder(name: str | None) -> Path | None:
    return folder if name and (folder := Path(name).expanduser()).is_dir() else None


def mark_of_model(model: ModelSpec) -> object:
    """What is known of a second model's weights, besides its spec."""
    if name := hf_name(model):
        return hash_of_model(name)
    if not isinstance(model, str):
        return getattr(model, "fingerprint", None), code_hash(model)
    backend = model.partition(":")[0]
    if backend not in registry().entries("model") and is_reference(model):
        return code_hash(load_reference(model))
    return mark_of_model(open_model(model)) if backend in ("litellm", "vllm") else None


def known_by_name(given: object) -> bool:
    """Whether its name and file say all about it, as they do not for an instance or a closure."""
    if inspect.isclass(given) or inspect.isfunction(given):
        return "<" not in given.__qualname__ and given.__module__ != "__main__"
    return given is None or isinstance(given, str | os.PathLike)
