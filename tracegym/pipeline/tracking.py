"""Sends the metrics of training to TensorBoard and to Weights & Biases."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from tracegym.core.errors import InputError, describe, warn
from tracegym.core.settings import StepListener
from tracegym.core.system.files import make_folder

TRACKERS = ("tensorboard", "wandb")


def check_trackers(names: Collection[str]) -> None:
    for name in names:
        if name not in TRACKERS:
            raise InputError(f"There is no log {name!r}. Choose from {', '.join(TRACKERS)}.")
        if find_spec(name) is None:
            raise InputError(f'Logging to {name} needs a package. Run: pip install "tracegym[{name}]"')


@contextmanager
def open_trackers(names: Collection[str], folder: Path) -> Iterator[StepListener]:
    """A log that fails once training has begun is warned of, and stops nothing."""
    with ExitStack() as stack:
        makers = {"tensorboard": _tensorboard, "wandb": _wandb}
        logs = {name: stack.enter_context(makers[name](folder)) for name in dict.fromkeys(names)}

        def listen(trainer: str, step: int, metrics: Mapping[str, float]) -> None:
            for name, log in list(logs.items()):
                try:
                    log(trainer, step, metrics)
                except Exception as error:  # noqa: BLE001 - the library's code
                    warn(f"Logging to {name} has stopped: {describe(error)}")
                    del logs[name]

        yield listen


@contextmanager
def _tensorboard(folder: Path) -> Iterator[StepListener]:
    from torch.utils.tensorboard import SummaryWriter

    make_folder(folder / "tensorboard")
    with SummaryWriter(str(folder / "tensorboard")) as writer:

        def log(trainer: str, step: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(f"{trainer}/{name}", value, step)
            writer.flush()

        yield log


@contextmanager
def _wandb(folder: Path) -> Iterator[StepListener]:
    import wandb

    make_folder(folder / "wandb")
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "tracegym"),
            # From the folder, so that a run that resumes goes on in the same charts.
            id=hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16],
            name=folder.resolve().name,
            dir=folder,
            resume="allow",
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise InputError(
            f"Weights & Biases cannot start: {error}. Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    with run:
        for trainer in ("sft", "dagger", "grpo"):
            run.define_metric(f"{trainer}/*", step_metric=f"{trainer}/step")
        yield lambda trainer, step, metrics: run.log(
            {f"{trainer}/{name}": value for name, value in {**metrics, "step": step}.items()}
        )
