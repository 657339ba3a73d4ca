"""`collect` and `evaluate`: run an agent on a benchmark's tasks."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from tracegym.core.benchmark import Benchmark, draw_tasks
from tracegym.core.episode import Sink, StoreSpec, open_recorder
from tracegym.core.errors import InputError, warn
from tracegym.core.hashing import derive_seed
from tracegym.core.specs import ModelSpec
from tracegym.core.system.files import make_folder, write_whole
from tracegym.core.system.progress import note, progress
from tracegym.core.trajectory import Task, Trajectory
from tracegym.evaluation.results import Evaluation, Unavailable
from tracegym.pipeline.agents import AgentSettings as AgentSettings
from tracegym.pipeline.agents import BenchmarkSpec as BenchmarkSpec
from tracegym.pipeline.agents import Setup
from tracegym.pipeline.batch import Batch
from tracegym.pipeline.destinations import check_file, check_folder
from tracegym.pipeline.experiment import Experiment
from tracegym.pipeline.keeping import KeepSolved
from tracegym.pipeline.ledger import Ledger, open_ledger, path_of
from tracegym.pipeline.run_settings import CollectSettings as CollectSettings
from tracegym.pipeline.run_settings import EvalSettings as EvalSettings
from tracegym.rollouts.runner import Runner

_USUAL_TASKS = 100


def collect(
    benchmark: BenchmarkSpec,
    model: ModelSpec,
    *,
    store: StoreSpec,
    resume: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Run and score tasks, and keep the trajectories. `options` are the flags of `tracegym collect`.

    An interrupted run goes on where it stopped. With `resume=True` so does a finished one; with False, none.
    """
    return run_experiment("Collecting", benchmark, model, store, None, resume, CollectSettings(**options))


def evaluate(
    benchmark: BenchmarkSpec,
    model: ModelSpec,
    *,
    store: StoreSpec | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Measure a solve rate, and write it to `out` as JSON. `options` are the flags of `tracegym eval`.

    With `out` or `store`, it resumes as `collect` does.
    """
    if out is not None:
        check_file(out := Path(out).expanduser())
        if isinstance(store, str | os.PathLike) and Path(store).expanduser().resolve() == out.resolve():
            raise InputError(f"--out and --store are the same file, {out}. Choose two.")
    return run_experiment("Evaluating", benchmark, model, store, out, resume, EvalSettings(**options))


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
    benchmark: Benchmark,
    count: int | None,
    split: str,
    seed: int,
    tiers: Collection[int],
    on_unavailable: Callable[[Task, str], None] | None = None,
) -> list[Task]:
    """The first that can run here."""
    if count is None and not benchmark.ends(split):
        count = _USUAL_TASKS
    tasks = list(islice(draw_tasks(benchmark, split, seed, tiers, on_unavailable=on_unavailable), count))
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


def run_experiment(
    title: str,
    spec: BenchmarkSpec,
    model: ModelSpec,
    store: StoreSpec | None,
    out: Path | None,
    resume: bool | None,
    settings: CollectSettings,
) -> Evaluation:
    anchor = _anchor(store, out, resume, settings)
    setup, unavailable = Setup(spec, settings), list[Unavailable]()
    settings = settings.on(setup.benchmark)
    tasks = first_tasks(
        setup.benchmark,
        settings.tasks,
        settings.split,
        settings.seed,
        settings.difficulty,
        lambda task, reason: unavailable.append(Unavailable(task=task.id, reason=reason)),
    )
    check_store(store)
    with ExitStack() as stack:
        experiment = Experiment(spec, setup, model, tasks, settings, stack)
        identity = experiment.identity(resume) if anchor else None
        ledger = stack.enter_context(closing(open_ledger(anchor, identity, store, resume, settings.redacts)))
        batch = Batch(experiment, ledger)
        if batch.pending:
            runner = experiment.runner(batch.budget)
            with _sink(store, settings, ledger) as sink:
                batch.run(title, runner, sink)
        evaluation = batch.evaluation().model_copy(update={"unavailable": [*unavailable, *experiment.seen]})
        if out is not None:
            make_folder(out.parent)
            write_whole(out, evaluation.to_json())
        if not evaluation.unfinished:
            ledger.finish()
            if evaluation.infra_errors and ledger.lasting:
                note("With --resume, the same command runs only the episodes with an infra_error again.")
    return evaluation


def _anchor(
    store: StoreSpec | None, out: Path | None, resume: bool | None, settings: CollectSettings
) -> Path | None:
    """The file beside which the run's progress is kept."""
    if resume is not None and not isinstance(resume, bool):
        raise InputError(f"resume is {resume!r}. Give True or False, or leave it out.")
    if store is None and (settings.keep_solved or settings.redacts):
        raise InputError(f"{'--keep-solved' if settings.keep_solved else '--redact'} needs a --store.")
    anchor = out if out and (out.is_file() or not out.exists()) else path_of(store)
    if resume and anchor is None:
        raise InputError("--resume needs a file in --out or --store, beside which a run keeps its progress.")
    return anchor


@contextmanager
def _sink(store: StoreSpec | None, settings: CollectSettings, ledger: Ledger) -> Iterator[Sink]:
    with ExitStack() as stack:
        recorder = stack.enter_context(recording_to(store)).recorder
        if recorder is not None and settings.keep_solved:
            recorder = KeepSolved(recorder, path_of(store), ledger.mark_duplicate)
        if recorder is not None and settings.redacts:
            from tracegym.recorders.redaction import redacted

            # Outermost, so that solves are compared in the form in which the store has them.
            recorder = stack.enter_context(closing(redacted(recorder, settings.redact_pattern)))
        yield Sink(recorder)


def check_store(store: StoreSpec | None) -> None:
    """Refuse a file that is not a store now, before a model is loaded, and create nothing yet."""
    if isinstance(store, str | os.PathLike):
        path = Path(store).expanduser()
        if path.exists():
            with recording_to(store):
                pass
        else:
            check_folder(path.parent, flag="--store")
