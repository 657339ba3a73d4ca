"""`collect` and `evaluate`: run an agent on a benchmark's tasks."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from tracegym.app.destinations import check_file, check_folder
from tracegym.core.benchmark import Benchmark
from tracegym.core.episode import Sink, StoreSpec, open_recorder
from tracegym.core.errors import InputError, warn
from tracegym.core.evaluation import Evaluation
from tracegym.core.progress import progress
from tracegym.core.runner import Runner
from tracegym.core.seeds import derive_seed
from tracegym.core.selection import draw_tasks
from tracegym.core.session import Limits
from tracegym.core.specs import ModelSpec, open_adapter, open_benchmark, open_model
from tracegym.core.task import Task
from tracegym.core.trajectory import Trajectory

BenchmarkSpec = str | Benchmark | type[Benchmark]


class AgentSettings(Limits):
    """How episodes are run, under `collect`, `evaluate` and GRPO alike."""

    agent: str = Field(default="plain", description="plain, langchain, autogen, strands, or a plugin's name.")
    sandbox: str | None = Field(default=None, description="Replaces the benchmark's own sandbox.")
    difficulty: list[int] = Field(default=[], description="Only tasks of this tier. May be repeated.")
    concurrency: int = Field(default=64, ge=1, le=4096, description="Episodes at once.")

    @field_validator("difficulty", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [] if given is None else [given] if isinstance(given, int) else given

    @property
    def limits(self) -> Limits:
        return Limits(**self.model_dump(include=set(Limits.model_fields)))


class CollectSettings(AgentSettings):
    tasks: int = Field(default=100, ge=1, description="How many tasks to run.")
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
        check_file(Path(out))
        if isinstance(store, str | os.PathLike) and Path(store).resolve() == Path(out).resolve():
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
    benchmark: Benchmark, count: int, split: str, seed: int, tiers: Collection[int]
) -> list[Task]:
    tasks = list(islice(draw_tasks(benchmark, split, seed, tiers), count))
    if len(tasks) < count:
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
    benchmark = open_benchmark(spec, settings.sandbox)
    tasks = first_tasks(benchmark, settings.tasks, settings.split, settings.seed, settings.difficulty)
    adapter = open_adapter(settings.agent)
    check_store(store)
    policy = open_model(model, benchmark)
    with recording_to(store) as sink:
        runner = Runner(
            benchmark,
            policy,
            adapter,
            sink,
            settings.limits,
            settings.temperature,
            concurrency=settings.concurrency,
        )
        trajectories = run_tasks(title, runner, tasks, settings.seed)
    name = spec if isinstance(spec, str) else type(benchmark).__name__
    return Evaluation.of(trajectories, benchmark=name, model=policy.name, **settings.model_dump())


def check_store(store: StoreSpec | None) -> None:
    """Refuse a file that is not a store now, before a model is loaded, and create nothing yet."""
    if isinstance(store, str | os.PathLike):
        path = Path(store).expanduser()
        if path.exists():
            with recording_to(store):
                pass
        else:
            check_folder(path.parent, flag="--store")
