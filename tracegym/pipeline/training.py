"""The way from a model to a checkpoint folder that SFT, DAgger and GRPO share."""

import inspect
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from tracegym.core.benchmark import draw_tasks, training_tasks
from tracegym.core.checkpoint import FILE, Checkpoint, Stage
from tracegym.core.episode import StoreSpec
from tracegym.core.errors import InputError, about
from tracegym.core.protocols import Reward
from tracegym.core.registry import registry
from tracegym.core.settings import RoundSettings, StepListener, TrainSettings
from tracegym.core.system.launcher import launched
from tracegym.core.system.progress import note
from tracegym.engine.vllm.serving import served
from tracegym.pipeline.agents import AgentSettings, BenchmarkSpec, Setup
from tracegym.pipeline.destinations import RedactionSettings, check_folder, check_store, recording_to
from tracegym.pipeline.models import Location, checkpoint_of, trainable_name
from tracegym.pipeline.resuming import forget, open_log, unfinished
from tracegym.pipeline.tracking import check_trackers, open_trackers
from tracegym.recorders.sqlite import trainings
from tracegym.rollouts.runner import Runner
from tracegym.trainers.curriculum import open_curriculum

if TYPE_CHECKING:
    from tracegym.trainers.journal import Journal
    from tracegym.trainers.policy import Policy

P = ParamSpec("P")
T = TypeVar("T")

_SCRATCH = ".writing-*"
_leading = ContextVar("tracegym_leading", default=False)


class RoundOptions(RedactionSettings, RoundSettings, AgentSettings):
    """Of a stage that trains with the agent in the loop."""


class Training:
    """One stage's training. The model's spec and the destination are checked at once, without torch."""

    def __init__(
        self,
        stage: str,
        model: Location,
        out: Location,
        resume: bool,
        trackers: str | Collection[str],
        on_step: StepListener | None,
    ) -> None:
        self._stage, self._model, self._out, self._resume, self._on_step = stage, model, out, resume, on_step
        self.name, self._folder = trainable_name(model), Path(out)
        begun = bool(unfinished(self._folder, "training") or any(self._folder.glob(_SCRATCH)))
        if not (resume and begun and _stopped_early(self._folder)):
            check_destination(self._folder, resuming=resume and begun)
        self._trackers = [trackers] if isinstance(trackers, str) else trackers
        check_trackers(self._trackers)
        self._earlier, self._finished = checkpoint_of(self.name), False

    @contextmanager
    def loaded(self, settings: TrainSettings) -> Iterator["Policy"]:
        """The policy, on all of the processes that the settings or a launcher give."""
        if settings.gpus == 1 and not launched():
            from tracegym.trainers.policy import Policy

            yield Policy.load(self.name, settings)
            return
        from tracegym.trainers.parallel.policy import DistributedPolicy
        from tracegym.trainers.parallel.ranks import launched_ranks
        from tracegym.trainers.parallel.starting import started_ranks

        with nullcontext(launched_ranks()) if launched() else started_ranks(settings.gpus) as ranks:
            note(f"Training in {ranks.size} processes on {ranks.device.type}, under {settings.parallel}.")
            yield DistributedPolicy.load_on(ranks, self.name, settings)
            ranks.order("drop")

    @contextmanager
    def journal(
        self, inputs: str, store: object, settings: TrainSettings, weights: Mapping[str, float] | None = None
    ) -> Iterator["Journal"]:
        """Through it, a trainer reports its steps to the store and the trackers, and saves its state.

        Call `save` inside it, so that the store calls no training finished that left no checkpoint.
        """
        from tracegym.trainers.journal import Journal

        with closing(open_log(self._folder, "training", inputs)) as log:
            journal = Journal(log)
            self._take_up(journal)
            with (
                trainings.recorded(store, self._stage, self._model, self._out, settings, weights) as keep,
                open_trackers(self._trackers, self._folder) as track,
            ):
                journal.listeners = [track, keep, *filter(None, [self._on_step])]
                yield journal
        if self._finished:
            forget(self._folder, "training")

    def in_rounds(
        self,
        setup: Setup,
        options: RoundOptions,
        settings: RoundSettings,
        store: StoreSpec | None,
        inputs: str,
        train: Callable[["Policy", Runner, "Journal"], Stage],
        weights: Mapping[str, float] | None = None,
        rewards: Mapping[str, Reward] | None = None,
        *,
        built_in: bool = True,
    ) -> Checkpoint:
        """Train with the agent in the loop. `settings` are the trainer's part of the options."""
        check_store(store)
        chosen = options.model_dump(include={"agent", "keep", "live_tools", "verifier"})
        named = {"benchmark": setup.name} | {name: value for name, value in chosen.items() if value}
        with ExitStack() as sampling:
            # The server comes first, so that a trainer on the same GPU sizes its trees by what is left.
            asleep = ExitStack()
            serving = served(self.name, options, settings, options.max_tokens)
            if server := options.vllm and sampling.enter_context(serving):
                from tracegym.engine.vllm.publishing import publishing, sleep_of

                # A plugin's trainer may update with the server awake.
                if built_in and (sleep := sleep_of(server)):
                    asleep.enter_context(sleep())
            with self.loaded(settings) as policy:
                if server:
                    asleep.close()
                    sampling.enter_context(publishing(policy, server, self._folder))
                runner = setup.runner(server or policy.model, rewards=rewards or {})
                redactor = options.redactor()
                noted = redactor.value(settings) if redactor else settings
                with (
                    recording_to(store, redactor) as sink,
                    self.journal(
                        inputs, next((each.recorder for each in sink.stores), None), noted, weights
                    ) as journal,
                ):
                    stage = train(policy, replace(runner, sink=sink), journal)
                    sampling.close()
                    return self.save(policy, stage.model_copy(update={"data": named | stage.data}))

    def save(self, policy: "Policy", stage: Stage) -> Checkpoint:
        from tracegym.trainers.export.hf import save

        checkpoint = Checkpoint(base_model=self._earlier.base_model, recipe=[*self._earlier.recipe, stage])
        clear_scratch(self._folder)
        save(policy, checkpoint, self._folder)
        self._finished = not stage.data.get("unfinished")
        return checkpoint

    def _take_up(self, journal: "Journal") -> None:
        """Go on from the saved state, or say why not."""
        assert journal.path is not None
        if not journal.path.exists():  # only its own run may replace a checkpoint that stopped early
            check_destination(self._folder, resuming=True)
            if self._resume and any(each.suffix == ".pt" for each in unfinished(self._folder, "training")):
                note(f"Starting anew: the unfinished run in {self._folder} had other settings or data.")
        elif not self._resume:
            note(f"Starting anew. With --resume, the run in {self._folder} would have gone on.")
            journal.path.unlink()
        if not self._resume:
            journal.log.clear()


def check_rounds(benchmark: BenchmarkSpec, options: RoundOptions, student: str | None = None) -> Setup:
    """Refuse tiers that have no task, and validation that has none, before a model is loaded."""
    setup = Setup(benchmark, options, student)
    for tiers in [tiers for tiers, _ in options.schedule] or [options.difficulty]:
        setup.check(next(training_tasks(setup.benchmark, options.seed, tiers)))
    if options.curriculum == "fixed":
        open_curriculum(setup.benchmark, options, options.difficulty, {})
    if options.validation_tasks:
        tasks = draw_tasks(setup.benchmark, "validation", options.seed, options.tiers(options.difficulty))
        with about("validation_tasks"):
            try:
                task = next(tasks)
            except InputError as error:  # its remedy is for `eval`
                cause = str(error).partition(". ")[0].rstrip(".")
                raise InputError(f"{cause}. Add some, or train without validation.") from error
            setup.check(task)
    return setup


def with_journal(trainer: Callable[..., Stage], journal: "Journal") -> dict[str, Any]:
    """The keyword argument, for a trainer that takes it. A plugin need not."""
    return {"journal": journal} if "journal" in inspect.signature(trainer).parameters else {}


def check_processes(settings: TrainSettings, trainer: str) -> None:
    size = launched() or settings.gpus
    if settings.gpus not in (1, size):
        raise InputError(f"gpus is {settings.gpus}, but {size} processes were launched. Make them agree.")
    if size > 1 and trainer not in ("sft", "dagger", "grpo"):
        raise InputError(f"The trainer {trainer} runs in one process. Leave out gpus, and the launcher.")
    if size == 1 and settings.parallel == "fsdp":
        raise InputError("fsdp shares the weights among GPUs. Give gpus, of 2 or more.")


def check_destination(out: Path, *, resuming: bool) -> None:
    """A checkpoint replaces nothing there, but for what a run that was killed as it saved has left."""
    check_folder(out, ("config.json",) if resuming else ("config.json", "README.md", FILE))


def _stopped_early(out: Path) -> bool:
    """Whether the checkpoint there is of a run that met its spending cap, and may go on."""
    return (out / FILE).exists() and any(
        each.data.get("unfinished") for each in Checkpoint.read(out).recipe[-1:]
    )


def clear_scratch(out: Path) -> None:
    for scratch in out.glob(_SCRATCH):
        shutil.rmtree(scratch)


def on_first_rank(function: Callable[P, T]) -> Callable[P, T]:
    """Every rank calls it and gets its result, but only the first runs it."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if not launched() or _leading.get():
            return function(*arguments, **options)
        registry().load("trainer", "sft")  # names the extra to install, if torch is missing
        from tracegym.trainers.parallel.policy import follow
        from tracegym.trainers.parallel.ranks import launched_ranks

        result: T
        if (ranks := launched_ranks()).rank:
            result = follow(ranks)
            return result
        mark = _leading.set(True)
        try:
            result = function(*arguments, **options)
        finally:
            _leading.reset(mark)
        ranks.order("return", result)
        return result

    return call
