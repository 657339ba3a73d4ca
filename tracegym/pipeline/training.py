"""The way from a model to a checkpoint folder that all training takes."""

import inspect
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from tracegym.core.benchmark import Benchmark
from tracegym.core.checkpoint import FILE, Checkpoint, Stage
from tracegym.core.errors import InputError
from tracegym.core.hashing import value_hash
from tracegym.core.protocols import Model
from tracegym.core.registry import registry
from tracegym.core.settings import StepListener, TrainSettings
from tracegym.core.specs import ModelSpec, full_model_spec, open_model
from tracegym.core.system.launcher import launched
from tracegym.core.system.progress import note
from tracegym.evaluation.provenance import hub_revision
from tracegym.pipeline.destinations import check_folder
from tracegym.pipeline.inputs import hash_of_model
from tracegym.pipeline.logs import check_logs, open_logs

if TYPE_CHECKING:
    from tracegym.trainers.policy import Policy


Location = str | os.PathLike[str]

_STATES, _SCRATCH = ".unfinished-*", ".writing-*"


def trainable_name(model: Location) -> str:
    """The id or folder of an `hf:` model. Any other is refused."""
    backend, _, name = full_model_spec(model).partition(":")
    if backend != "hf":
        raise InputError(f"{model} has no weights to train here. Give a Hugging Face id or folder.")
    return name


def check_model(spec: ModelSpec, benchmark: Benchmark | None = None) -> Model | None:
    """Refuse a model that is not there long before it is needed. Opens it, unless that loads weights."""
    backend, _, name = (full_model_spec(spec) if isinstance(spec, str | os.PathLike) else "").partition(":")
    if backend != "hf":
        return open_model(spec, benchmark)
    if not Path(name).expanduser().is_dir():
        registry().load("model", "hf")  # names the extra to install
        from huggingface_hub import hf_hub_download

        try:
            if not hub_revision(name):
                hf_hub_download(name, "config.json")
        except Exception as error:  # the hub's client has many errors
            raise InputError(
                f"Cannot find the model {name} here or on huggingface.co ({type(error).__name__}). "
                f"Check its spelling. A hosted model is written as litellm:{name}."
            ) from error
    return None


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


class TrainingRun:
    """Checks the model's spec and the destination at once. torch is imported only by `load`."""

    def __init__(
        self, model: Location, out: Location, *, resume: bool = False, log: str | Collection[str] = ()
    ) -> None:
        self._name, self._resume = trainable_name(model), resume
        self._out, source = Path(out), Path(self._name).expanduser()
        begun = any(self._out.glob(_STATES)) or any(self._out.glob(_SCRATCH))
        if not (resume and begun and _stopped_early(self._out)):
            check_destination(self._out, resuming=resume and begun)
        self._log = [log] if isinstance(log, str) else log
        check_logs(self._log)
        known = (source / FILE).exists()
        self._earlier = Checkpoint.read(source) if known else Checkpoint(base_model=self._name)

    def load(self, settings: TrainSettings) -> "Policy":
        from tracegym.trainers.policy import Policy

        return Policy.load(self._name, settings)

    @contextmanager
    def loaded(self, settings: TrainSettings, trainer: str) -> Iterator["Policy"]:
        """As `load`, but on all of the processes that the settings or a launcher give."""
        check_processes(settings, trainer)
        if settings.gpus == 1 and not launched():
            yield self.load(settings)
            return
        from tracegym.trainers.parallel.policy import SharedPolicy
        from tracegym.trainers.parallel.ranks import launched_ranks
        from tracegym.trainers.parallel.starting import started_ranks

        with nullcontext(launched_ranks()) if launched() else started_ranks(settings.gpus) as ranks:
            note(f"Training in {ranks.size} processes on {ranks.device.type}, under {settings.parallel}.")
            yield SharedPolicy.load_on(ranks, self._name, settings)
            ranks.order("drop")

    @contextmanager
    def journal_for(
        self, train: Any, work: object, listeners: Sequence[StepListener | None]
    ) -> Iterator[dict[str, Any]]:
        """The keyword arguments that let a trainer report and resume, if it takes them.

        `work` holds all that decides the weights, so that no run goes on from the state of another.
        """
        from tracegym.trainers.journal import Journal

        path = self._out / f".unfinished-{value_hash(hash_of_model(self._name), work)[:16]}.pt"
        if not path.exists():  # only its own run may replace a checkpoint that stopped early
            check_destination(self._out, resuming=True)
        if path.exists() and not self._resume:
            note(f"Starting anew. With --resume, the run in {self._out} would have gone on.")
            path.unlink()
        elif self._resume and not path.exists() and any(self._out.glob(f"{_STATES}.pt")):
            note(f"Starting anew: the unfinished run in {self._out} had other settings or data.")
        with open_logs(self._log, self._out) as log:
            journal = Journal(path, [log, *filter(None, listeners)])
            yield {"journal": journal} if "journal" in inspect.signature(train).parameters else {}

    def save(self, policy: "Policy", stage: Stage) -> Checkpoint:
        from tracegym.trainers.export.hf import save

        checkpoint = Checkpoint(base_model=self._earlier.base_model, recipe=[*self._earlier.recipe, stage])
        clear_scratch(self._out)
        save(policy, checkpoint, self._out)
        for state in () if stage.data.get("unfinished") else self._out.glob(_STATES):
            shutil.rmtree(state) if state.is_dir() else state.unlink()
        return checkpoint


P = ParamSpec("P")

T = TypeVar("T")


_leading = ContextVar("tracegym_leading", default=False)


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
