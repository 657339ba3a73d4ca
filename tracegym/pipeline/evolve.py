"""`evolve`: search for a better system prompt, and store it with the checkpoint."""

import os
import shutil
from contextlib import closing, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import Field

from tracegym.core.checkpoint import Checkpoint, Stage
from tracegym.core.episode import StoreSpec
from tracegym.core.errors import InputError, about
from tracegym.core.overlap import marks_of
from tracegym.core.protocols import Model, ModelWrapper
from tracegym.core.specs import ModelSpec, open_model
from tracegym.core.system.progress import note
from tracegym.core.trajectory import Request, Step, Task
from tracegym.engine.vllm.serving import served
from tracegym.evaluation.provenance import code_hash
from tracegym.pipeline.agents import AgentSettings, BenchmarkSpec, Setup, first_tasks
from tracegym.pipeline.destinations import RedactionSettings, check_folder, check_store, recording_to
from tracegym.pipeline.models import Location, check_access, check_model, checkpoint_of, trainable_name
from tracegym.pipeline.resuming import (
    FREE,
    FREE_IN_TRAINING,
    forget,
    hash_of_tasks,
    inputs_hash,
    open_log,
    unfinished,
)
from tracegym.pipeline.training import check_destination, clear_scratch
from tracegym.trainers.export.folder import staging


class EvolveOptions(RedactionSettings, AgentSettings):
    """The flags of `tracegym evolve`."""

    episodes: int = Field(default=300, ge=1, description="The search stops once it has used this many.")
    tasks: int = Field(default=48, ge=1, description="Training tasks to search on.")
    validation_tasks: int = Field(default=32, ge=1, description="Tasks on which the prompt is picked.")
    batch_size: int = Field(default=4, ge=1, description="Runs that the reviewer reads for a proposal.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds the tasks and the search.")


def check(
    benchmark: BenchmarkSpec, reviewer: ModelSpec, options: EvolveOptions
) -> tuple[Setup, list[Task], list[Task]]:
    """Also gives the tasks to search on, and those to pick on."""
    with about("reviewer"):
        if find_spec("gepa") is None:
            raise InputError('Prompt evolution needs the gepa library. Run: pip install "tracegym[evolve]"')
        check_model(reviewer)
    setup = Setup(benchmark, options)
    train, validation = (
        first_tasks(setup.benchmark, count, split, options.seed, options.difficulty)
        for split, count in (("train", options.tasks), ("validation", options.validation_tasks))
    )
    if options.episodes <= len(validation):
        raise InputError(
            f"Measuring the first prompt takes {len(validation)} episodes. Give more --episodes."
        )
    setup.check(train[0])
    return setup, train, validation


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
    chosen, name = EvolveOptions(**options), trainable_name(model)
    folder = _destination(name, out)
    earlier = checkpoint_of(name)
    setup, train, validation = check(benchmark, reviewer, chosen)
    check_store(store)
    check_access(chosen, reviewer=reviewer)
    from tracegym.trainers.evolve.search import search

    start = earlier.system_prompt or setup.benchmark.system_prompt_for(train[0])
    tasks, code = hash_of_tasks(setup.benchmark, [*train, *validation]), map(code_hash, setup.code.values())
    # The reviewer counts by its name alone: what it proposed stands, even if it has moved to another address.
    named = reviewer if isinstance(reviewer, str | os.PathLike) else open_model(reviewer).name
    inputs = inputs_hash(
        chosen, [model], named, setup.name, tasks, *code, free=(*FREE_IN_TRAINING, "episodes")
    )
    with (
        served(name, chosen) if chosen.vllm else nullcontext(open_model(model)) as policy,
        closing(open_log(folder, "evolve", inputs)) as log,
        recording_to(store, chosen.redactor()) as sink,
    ):
        critic = _Reasoning(open_model(reviewer), chosen.reasoning_effort)
        runner = setup.runner(policy, sink=sink, temperature=0.0, tags={"stage": "rollout", "for": "evolve"})
        limits = chosen.model_dump(include={"episodes", "batch_size", "seed"})
        prompt, data = search(runner, critic, start, train, validation, log, **limits)
    scores = [each["validation"] for each in data["candidates"]]
    note(f"Validation: {scores[0]:.0%} at first, {max(scores):.0%} with the best of {len(scores)}.")
    data |= {"benchmark": setup.name, **marks_of(train, setup.benchmark)}
    settings = chosen.model_dump(exclude=FREE - {"concurrency"}) | {"reviewer": critic.name}
    checkpoint = Checkpoint(
        base_model=earlier.base_model,
        recipe=[*earlier.recipe, Stage(name="evolve", settings=settings, data=data, history=[])],
        # An evaluation of the old prompt says nothing of a new one.
        evaluation=earlier.evaluation if prompt == start else None,
        system_prompt=earlier.system_prompt if prompt == start else prompt,
    )
    if out is None:
        checkpoint.write(folder)
    else:
        _copy(name, folder, checkpoint)
    forget(folder, "evolve")
    return checkpoint


class _Reasoning(ModelWrapper):
    """The model that is searched for is local, so `--reasoning-effort` is meant for the reviewer."""

    def __init__(self, model: Model, effort: str | None) -> None:
        super().__init__(model)
        self._effort = effort

    async def complete(self, request: Request) -> Step:
        sampling = request.sampling.model_copy(update={"reasoning_effort": self._effort})
        return await self.inner.complete(request.model_copy(update={"sampling": sampling}))


def _destination(name: str, out: Location | None) -> Path:
    folder = Path(name if out is None else out).expanduser()
    if out is not None:
        check_destination(folder, resuming=bool(unfinished(folder, "evolve")))
    elif folder.is_dir():
        check_folder(folder, flag="--model")
    else:
        raise InputError(f"{name} is not a folder, so it cannot hold a prompt. Give --out for a copy of it.")
    return folder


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
