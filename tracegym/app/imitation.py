"""`train_sft`: from stored runs to a checkpoint folder."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from tracegym.app.training import Location, TrainingRun
from tracegym.core.checkpoint import Checkpoint
from tracegym.core.errors import InputError
from tracegym.core.progress import note
from tracegym.core.registry import registry
from tracegym.core.training import SFTSettings
from tracegym.core.trajectory import Trajectory
from tracegym.recorders.reading import open_traces


def train_sft(model: Location, *, store: Location, out: Location, **options: Any) -> Checkpoint:
    """Teach a model the store's finished trajectories. `options` are the flags of `tracegym train sft`."""
    settings = SFTSettings(**options)
    run = TrainingRun(model, out)
    with open_traces(store) as traces:
        left_out = Counter[str]()
        chosen = _worth_imitating(traces.trajectories(), settings.min_score, left_out)
        if (first := next(chosen, None)) is None:
            found = f"Left out: {_counts(left_out)}" if left_out else "It is empty"
            raise InputError(
                f"{store} has nothing to train on. {found}. "
                "Add runs with `tracegym collect` or `tracegym.record`."
            )
        train = registry().load("trainer", "sft")
        policy = run.load(settings)
        stage = train(policy, chain([first], chosen), settings)
    if left_out:
        note(f"Trajectories left out: {_counts(left_out)}.")
    return run.save(policy, stage.model_copy(update={"data": stage.data | {"left_out": dict(left_out)}}))


def _worth_imitating(
    trajectories: Iterable[Trajectory], min_score: float, left_out: Counter[str]
) -> Iterator[Trajectory]:
    """Finished runs that were not scored as failures. Held-out tasks never reach training."""
    for each in trajectories:
        if each.task and each.task.split in ("validation", "test"):
            left_out[f"from the {each.task.split} split"] += 1
        elif each.status != "done":
            left_out[f"with the status {each.status}"] += 1
        elif each.score and each.score.outcome < min_score:
            left_out[f"scored below {min_score:g} (see --min-score)"] += 1
        elif not each.steps:
            left_out["with no model call"] += 1
        else:
            yield each


def _counts(reasons: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in reasons.items())
