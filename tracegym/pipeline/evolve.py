"""`evolve`: search for a better system prompt, and store it with the checkpoint."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import Field

from tracegym.core.checkpoint import FILE, Checkpoint, Stage
from tracegym.core.episode import StoreSpec
from tracegym.core.errors import InputError
from tracegym.core.hashing import value_hash
from tracegym.core.overlap import marks_of
from tracegym.core.specs import ModelSpec, open_model
from tracegym.core.system.files import make_folder
from tracegym.core.system.progress import note
from tracegym.core.trajectory import Task
from tracegym.engine.vllm.checks import check_settings
from tracegym.engine.vllm.sampling import capped, served
from tracegym.pipeline.agents import AgentSettings, BenchmarkSpec, Setup
from tracegym.pipeline.destinations import check_folder
from tracegym.pipeline.inputs import hash_of_code, hash_of_model, hash_of_tasks
from tracegym.pipeline.run_settings import WHERE, deciding
from tracegym.pipeline.running import check_store, first_tasks, recording_to
from tracegym.pipeline.training import Location, check_destination, check_model, clear_scratch, trainable_name
from tracegym.trainers.export.folder import staging


class SearchSettings(AgentSettings):
    episodes: int = Field(default=300, ge=1, description="The search stops once it has used this many.")
    tasks: int = Field(default=48, ge=1, description="Training tasks to search on.")
    validation_tasks: int = Field(default=32, ge=1, description="Tasks on which the prompt is picked.")
    batch_size: int = Field(default=4, ge=1, description="Runs that the reviewer reads for a proposal.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds the tasks and the search.")


class EvolveSettings(SearchSettings):
    reviewer: str = Field(description="The model that writes prompts: any model spec.")


def check_reviewer(reviewer: ModelSpec) -> None:
    """Loads no weights."""
    if find_spec("gepa") is None:
        raise InputError('Prompt evolution needs the gepa library. Run: pip install "tracegym[evolve]"')
    check_model(reviewer)


def search_tasks(setup: Setup, settings: SearchSettings) -> tuple[list[Task], list[Task]]:
    """Those to search on, and those to pick on."""
    train, validation = (
        first_tasks(setup.benchmark, count, split, settings.seed, settings.difficulty)
        for split, count in (("train", settings.tasks), ("validation", settings.validation_tasks))
    )
    if settings.episodes <= len(validation):
        raise InputError(
            f"Measuring the first prompt takes {len(validation)} episodes. Give more --episodes."
        )
    setup.check(train[0])
    return train, validation


def evolve(
    model: Location,
    benchmark: BenchmarkSpec,
    *,
    reviewer: ModelSpec,
    out: Location | None = None,
    store: StoreSpec | None = None,
    **options: Any,
) -> Checkpoint:
    """Put the best prompt in the model's `tracegym.json`, or in that of a copy at `out`. It resumes.

    `options` are the flags of `tracegym evolve`.
    """
    settings, name = SearchSettings(**options), trainable_name(model)
    source = Path(name).expanduser()
    if out is None and not source.is_dir():
        raise InputError(f"{name} is not a folder, so it cannot hold a prompt. Give --out for a copy of it.")
    folder = source if out is None else Path(out).expanduser()
    if out is None:
        check_folder(folder, flag="--model")
    else:
        check_destination(folder, resuming=any(folder.glob(".evolving-*")))
    earlier = Checkpoint.read(source) if (source / FILE).exists() else Checkpoint(base_model=name)
    check_reviewer(reviewer)
    check_settings(settings)
    setup = Setup(benchmark, settings)
    train, validation = search_tasks(setup, settings)
    check_store(store)
    from tracegym.trainers.evolve.search import Memory, search

    start = earlier.system_prompt or setup.benchmark.system_prompt_for(train[0])
    with served(name, settings) if settings.vllm else nullcontext(open_model(model)) as policy:
        critic = open_model(reviewer)
        chosen = settings.model_dump(exclude=WHERE) | {"reviewer": critic.name}
        fixed = deciding(settings, "concurrency", "timeout", "episodes")
        tasks, code = hash_of_tasks(setup.benchmark, [*train, *validation]), hash_of_code(setup, settings)
        work = value_hash(hash_of_model(name), tasks, code, setup.name, critic.name, fixed)
        memory = folder / f".evolving-{work[:16]}.jsonl"
        make_folder(folder)
        tags = {"stage": "rollout", "for": "evolve"}
        runner = setup.runner(capped(policy, settings), temperature=0.0, tags=tags)
        with recording_to(store) as sink:
            limits = settings.model_dump(include={"episodes", "batch_size", "seed"})
            prompt, data = search(
                replace(runner, sink=sink), critic, start, train, validation, Memory(memory), **limits
            )
    scores = [each["validation"] for each in data["candidates"]]
    note(f"Validation: {scores[0]:.0%} at first, {max(scores):.0%} with the best of {len(scores)}.")
    data |= {"benchmark": setup.name, **marks_of(train, setup.benchmark)}
    checkpoint = Checkpoint(
        base_model=earlier.base_model,
        recipe=[*earlier.recipe, Stage(name="evolve", settings=chosen, data=data, history=[])],
        # An evaluation of the old prompt says nothing of a new one.
        evaluation=earlier.evaluation if prompt == start else None,
        system_prompt=earlier.system_prompt if prompt == start else prompt,
    )
    if out is None:
        checkpoint.write(folder)
    else:
        _copy(name, folder, checkpoint)
    memory.unlink(missing_ok=True)
    return checkpoint


def _copy(name: str, folder: Path, checkpoint: Checkpoint) -> None:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "README.md"]
    source = Path(name).expanduser()
    if not source.is_dir():
        source = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    clear_scratch(folder)
    with staging(folder, replace=True) as staged:
        for path in source.iterdir():
            if path.is_file() and not path.name.startswith("."):
                shutil.copyfile(path, staged / path.name)
        checkpoint.write(staged)
