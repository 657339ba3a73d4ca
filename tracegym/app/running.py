"""`collect` and `evaluate`: run an agent on a benchmark's tasks."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import Field

from tracegym.app.agents import AgentSettings as AgentSettings
from tracegym.app.agents import BenchmarkSpec as BenchmarkSpec
from tracegym.app.agents import Setup
from tracegym.app.destinations import check_file, check_folder
from tracegym.core.agent_function import AgentFunction
from tracegym.core.benchmark import Benchmark
from tracegym.core.checkpoint import FILE, Checkpoint
from tracegym.core.episode import Sink, StoreSpec, open_recorder
from tracegym.core.errors import InputError, warn
from tracegym.core.evaluation import Evaluation
from tracegym.core.progress import progress
from tracegym.core.runner import Runner
from tracegym.core.seeds import derive_seed
from tracegym.core.selection import draw_tasks
from tracegym.core.specs import ModelSpec, full_model_spec, open_model
from tracegym.core.stored import Recordings
from tracegym.core.task import Task
from tracegym.core.trajectory import Trajectory

_USUAL_TASKS = 100


class CollectSettings(AgentSettings):
    tasks: int | None = Field(
        default=None, ge=1, description="How many tasks to run. Left out: 100, or a store's whole split."
    )
    split: str = Field(default="train", description="train, validation or test.")
    seed: int = Field(default=0, description="Seeds the tasks and the samples.")
    temperature: float | None = Field(default=None, ge=0, description="Left out: the model's own.")


class EvalSettings(CollectSettings):
    split: str = Field(default="test", description="train, validation or test.")
    temperature: float | None = Field(default=0.0, ge=0, description="0 is greedy.")


def collect(benchmark: BenchmarkSpec, model: ModelSpec, *, store: StoreSpec, **options: Any) -> Evaluation:
    """Run and score tasks, and keep the trajectories. `options` are the flags of `tracegym collect`."""
    return _run("Collecting", benchmark, model, store, CollectSettings(**options))


def evaluate(
    benchmark: BenchmarkSpec,
    model: ModelSpec,
    *,
    store: StoreSpec | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Evaluation:
    """Measure a solve rate, and write it to `out` as JSON. `options` are the flags of `tracegym eval`."""
    if out is not None:
        check_file(out := Path(out).expanduser())
        if isinstance(store, str | os.PathLike) and Path(store).expanduser().resolve() == out.resolve():
            raise InputError(f"--out and --store are the same file, {out}. Choose two.")
    evaluation = _run("Evaluating", benchmark, model, store, EvalSettings(**options))
    if out is not None:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        Path(out).write_text(evaluation.to_json(), encoding="utf-8")
    return evaluation


@contextmanager
def recording_to(store: StoreSpec | None) -> Iterator[Sink]:
    """A store that cannot be opened is an error here, since it was asked for before any work began."""
    recorder = None if store is None else open_recorder(store)
    try:
        yield Sink(recorder)
    finally:
        if recorder is not store and (close := getattr(recorder, "close", None)):
            close()


def first_tasks(
    benchmark: Benchmark, count: int | None, split: str, seed: int, tiers: Collection[int]
) -> list[Task]:
    if count is None and not benchmark.finite:
        count = _USUAL_TASKS
    tasks = list(islice(draw_tasks(benchmark, split, seed, tiers), count))
    if count is not None and len(tasks) < count:
        warn(f"The {split} split has only {len(tasks)} of the {count} tasks asked for.")
    return tasks


def run_tasks(title: str, runner: Runner, tasks: Sequence[Task], seed: int) -> list[Trajectory]:
    """One episode for each task, with a progress bar."""
    solved = 0
    with progress(title, len(tasks)) as advance:

        def count(trajectory: Trajectory) -> None:
            nonlocal solved
            solved += trajectory.solved
            advance(f"{solved} solved")

        return runner.run_all(((task, derive_seed(seed, at)) for at, task in enumerate(tasks)), count)


def _run(
    title: str, spec: BenchmarkSpec, model: ModelSpec, store: StoreSpec | None, settings: CollectSettings
) -> Evaluation:
    setup = Setup(spec, settings)
    tasks = first_tasks(setup.benchmark, settings.tasks, settings.split, settings.seed, settings.difficulty)
    check_store(store)
    full = full_model_spec(model) if isinstance(model, str | os.PathLike) else ""
    if full.startswith("hf:"):
        setup.check(tasks[0])  # weights are slow to load
        if isinstance(setup.benchmark, Recordings) and settings.split != "train":
            _repeat_warnings(Path(full.removeprefix("hf:")).expanduser())
    policy = open_model(model, setup.benchmark)
    setup.check(tasks[0], policy)
    tags = {"stage": "eval"} if isinstance(settings, EvalSettings) else {}
    runner = setup.runner(policy, temperature=settings.temperature, tags=tags)
    with recording_to(store) as sink:
        trajectories = run_tasks(title, replace(runner, sink=sink), tasks, settings.seed)
    unused = isinstance(runner.adapter, AgentFunction) and not runner.adapter.usage.model_called
    name = f"{policy.name} (never called)" if unused else policy.name
    chosen = settings.model_dump() | {"tasks": settings.tasks or len(tasks)}
    return Evaluation.of(trajectories, benchmark=setup.name, model=name, **chosen)


def _repeat_warnings(folder: Path) -> None:
    """A checkpoint that was trained on every recorded task has none held out to be measured on."""
    recipe = Checkpoint.read(folder).recipe if (folder / FILE).is_file() else []
    for warning in {stage.data["warning"] for stage in recipe if stage.data.get("warning")}:
        warn(f"{folder}: {warning}")


def check_store(store: StoreSpec | None) -> None:
    """Refuse a file that is not a store now, before a model is loaded, and create nothing yet."""
    if isinstance(store, str | os.PathLike):
        path = Path(store).expanduser()
        if path.exists():
            with recording_to(store):
                pass
        else:
            check_folder(path.parent, flag="--store")
