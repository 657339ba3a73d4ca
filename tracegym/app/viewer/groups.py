"""A store's trainings, each with the groups of rollouts that its steps compared."""

from contextlib import suppress
from typing import Any, NamedTuple

from tracegym.app.viewer.source import Source, key_of, relative_path
from tracegym.app.viewer.trajectories import is_recorded_call
from tracegym.core.checkpoint import Checkpoint
from tracegym.core.errors import InputError
from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Trajectory
from tracegym.recorders.sqlite import groups, trainings
from tracegym.recorders.sqlite.groups import Group
from tracegym.recorders.sqlite.trainings import Training
from tracegym.trainers.grpo.advantages import rewarded, scored_group

_TITLES = {"sft": "SFT", "dagger": "DAgger", "grpo": "GRPO"}


class TrainingRun(NamedTuple):
    training: Training
    #: By step.
    groups: dict[int, list[Group]]
    #: Its tasks are recorded calls, so its rates are of agreement.
    agreement: bool = False

    @property
    def key(self) -> str:
        return str(self.training.number or self.training.trainer)

    @property
    def title(self) -> str:
        return _TITLES.get(self.training.trainer, self.training.trainer)


class Placed(NamedTuple):
    run: TrainingRun
    step: int
    group: Group

    @property
    def settings(self) -> GRPOSettings:
        """Those that advantages depend on."""
        used = self.run.training.settings
        return GRPOSettings(
            **{name: used[name] for name in ("advantages", "scale_rewards", "beta") if name in used}
        )

    @property
    def why_no_advantages(self) -> str | None:
        if not self.group.pieced:
            return None
        if not self.run.training.rewards:
            return "The store does not say how this training weighted its rewards."
        if self.step not in self.run.training.history:
            return "The trainer has not finished this step."
        if self.group.pieced == "partial" or not all(each.id for each in self.group.members):
            return "This training did not store its advantages, and a rollout that they depend on is gone."
        return None


def training_runs(source: Source) -> list[TrainingRun]:
    """Oldest first."""
    with source.reading() as store:
        found = trainings.read(store)
    by_training = source.cached("groups", lambda store: groups.read(store, trainings.read(store)))
    if 0 in by_training and all(each.sittings for each in found if each.trainer == "grpo"):
        found.insert(0, Training(trainer="grpo"))  # a trace file brings rollouts without their training
    runs = []
    for each in found:
        steps = by_training.get(each.number, {}) if each.trainer == "grpo" else {}
        ids = (member.id for groups in steps.values() for group in groups for member in group.members)
        first = next(filter(None, ids), None)
        agreement = first is not None and is_recorded_call(source.trajectory(key_of(first)))
        runs.append(
            TrainingRun(each if each.settings else _filled_from_checkpoint(each, source), steps, agreement)
        )
    return runs


def find_run(runs: list[TrainingRun], key: str | None) -> TrainingRun:
    """By its number, or the latest of a trainer."""
    for run in [*(each for each in runs if each.key == key), *reversed(runs)]:
        if key in (None, run.key, run.training.trainer):
            return run
    if key is None:
        raise InputError("No training has used this store yet.")
    raise InputError(f"The store has no training {key!r}. Choose one under Runs.")


def find_group(source: Source, id: str) -> Placed | None:
    """The group of which this trajectory is a rollout."""
    for run in training_runs(source):
        for step, of_step in run.groups.items():
            for group in of_step:
                if any(member.id == id for member in group.members):
                    return _with_rewards(source, Placed(run, step, group))
    return None


def listed(source: Source, key: str | None, step: int | None) -> dict[str, Any]:
    if not (runs := [each for each in training_runs(source) if each.groups]):
        return {"runs": []}
    run = find_run(runs, key)
    if step is not None and step not in run.groups:
        raise InputError(f"The store has no rollouts of step {step}. They go up to step {max(run.groups)}.")
    step = max(run.groups) if step is None else step
    return {
        "runs": [
            {"key": each.key, "name": relative_path(each.training.folder or each.title)} for each in runs
        ],
        "run": run.key,
        "agreement": run.agreement,
        "steps": list(run.groups),
        "step": step,
        "unfinished": bool(run.training.number) and step not in run.training.history,
        "groups": [_line(_with_rewards(source, Placed(run, step, each)).group) for each in run.groups[step]],
    }


def _line(group: Group) -> dict[str, Any]:
    """`mixed` is what the trainer's metric counts: rewards that differ, whatever the outcomes."""
    rewards = {each.reward for each in group.members} - {None}
    return group.model_dump(include={"task", "mean"}) | {
        "key": next((key_of(each.id) for each in group.members if each.id), None),
        "outcomes": [each.outcome for each in group.members],
        "mixed": len(rewards) > 1 if rewards else None,
    }


def _with_rewards(source: Source, placed: Placed) -> Placed:
    """For a group that was pieced together, by the trainer's own functions, where they give what it had."""
    group, weights = placed.group, placed.run.training.rewards
    if not group.pieced or placed.why_no_advantages:
        return placed
    with source.reading() as store:
        runs = [_as_scored(store.get(each.id or ""), each.outcome) for each in group.members]
    having = [each for each in runs if each.score and each.score.components.keys() >= weights.keys()]
    scored = scored_group(rewarded(having, weights), placed.settings, runs)
    return placed._replace(group=group.model_copy(update=dict(scored)))


def _as_scored(run: Trajectory, outcome: float | None) -> Trajectory:
    """Without a later label."""
    score = None if outcome is None else run.score and run.score.model_copy(update={"outcome": outcome})
    return run.model_copy(update={"score": score})


def _filled_from_checkpoint(training: Training, source: Source) -> Training:
    """For one of which the store has only metrics. Its history tells that the checkpoint is its own."""
    for folder in (source.folder / "checkpoint", source.folder / "sft"):
        with suppress(InputError):
            for stage in Checkpoint.read(folder).recipe:
                if stage.name == training.trainer and stage.history == [*training.history.values()]:
                    known = {"settings": stage.settings, "rewards": stage.data.get("rewards", {})}
                    return training.model_copy(update=known | {"status": "finished"})
    return training
