"""A store's trainings, each with the groups of rollouts that its steps compared."""

from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from tracegym.app.viewer.source import Source, key_of
from tracegym.core.checkpoint import Checkpoint
from tracegym.core.errors import InputError
from tracegym.recorders.sqlite import trainings
from tracegym.recorders.sqlite.trainings import Rollout, Training

_TITLES = {"sft": "SFT", "dagger": "DAgger", "grpo": "GRPO"}


class TrainingRun(NamedTuple):
    training: Training
    #: By step.
    groups: dict[int, list[list[Rollout]]]

    @property
    def key(self) -> str:
        return str(self.training.number or self.training.trainer)

    @property
    def title(self) -> str:
        return _TITLES.get(self.training.trainer, self.training.trainer)


def training_runs(source: Source) -> list[TrainingRun]:
    """Oldest first."""
    with source.reading() as store:
        found = trainings.read(store)
    rollouts = _by_training_and_step(source.cached("rollouts", trainings.rollouts), found)
    if 0 in rollouts and not any(each.trainer == "grpo" and not each.number for each in found):
        found.insert(0, Training(trainer="grpo"))  # a merge brings rollouts without their training
    runs = []
    for training in (each if each.number else _filled_from_checkpoint(each, source) for each in found):
        steps = rollouts.get(training.number, {}) if training.trainer == "grpo" else {}
        size = training.settings.get("rollouts")
        runs.append(TrainingRun(training, {step: _groups(steps[step], size) for step in sorted(steps)}))
    return runs


def find_run(runs: list[TrainingRun], key: str | None) -> TrainingRun:
    """By its number, or the latest of a trainer."""
    for run in [*(each for each in runs if each.key == key), *reversed(runs)]:
        if key in (None, run.key, run.training.trainer):
            return run
    if key is None:
        raise InputError("No training has used this store yet.")
    raise InputError(f"The store has no training {key!r}. Choose one under Runs.")


def find_group(source: Source, id: str) -> tuple[TrainingRun, list[Rollout]] | None:
    """The group of which this trajectory is a rollout."""
    everything = (
        (run, group) for run in training_runs(source) for step in run.groups.values() for group in step
    )
    return next((each for each in everything if any(rollout.id == id for rollout in each[1])), None)


def listed(source: Source, key: str | None, step: int | None) -> dict[str, Any]:
    if not (runs := [each for each in training_runs(source) if each.groups]):
        return {"runs": []}
    run = find_run(runs, key)
    if step is not None and step not in run.groups:
        raise InputError(f"The store has no rollouts of step {step}. They go up to step {max(run.groups)}.")
    step = max(run.groups) if step is None else step
    return {
        "runs": [{"key": each.key, "title": each.title, "folder": each.training.folder} for each in runs],
        "run": run.key,
        "steps": list(run.groups),
        "step": step,
        "groups": [
            {"key": key_of(group[0].id), "task": group[0].task, "outcomes": [each.outcome for each in group]}
            for group in run.groups[step]
        ],
    }


def _by_training_and_step(
    rollouts: list[Rollout], found: list[Training]
) -> dict[int, dict[int, list[Rollout]]]:
    """A step that was done again after a resumption has its last rollouts only."""
    sittings = sorted((row, each.number) for each in found if each.trainer == "grpo" for row in each.sittings)
    rows = [row for row, _ in sittings]
    by_sitting = defaultdict[tuple[int, int], list[Rollout]](list)
    for rollout in rollouts:
        by_sitting[bisect_left(rows, rollout.number), rollout.step].append(rollout)
    steps = defaultdict[int, dict[int, list[Rollout]]](dict)
    for (sitting, step), members in by_sitting.items():
        steps[sittings[sitting - 1][1] if sitting else 0][step] = members
    return steps


def _groups(rollouts: list[Rollout], size: int | None) -> list[list[Rollout]]:
    """A step may draw one task twice."""
    by_task = defaultdict[str, list[Rollout]](list)
    for rollout in rollouts:
        by_task[rollout.task].append(rollout)
    size = size or len(rollouts)
    return [same[at : at + size] for same in by_task.values() for at in range(0, len(same), size)]


def _filled_from_checkpoint(training: Training, source: Source) -> Training:
    """For one of which the store has only metrics. Its history tells that the checkpoint is its own."""
    for folder in (source.folder / "checkpoint", source.folder / "sft"):
        with suppress(InputError):
            for stage in Checkpoint.read(folder).recipe:
                if stage.name == training.trainer and stage.history == [*training.history.values()]:
                    known = {"settings": stage.settings, "rewards": stage.data.get("rewards", {})}
                    return training.model_copy(update=known | {"status": "finished"})
    return training
