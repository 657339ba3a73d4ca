"""A GRPO group as a tree: rollouts share a branch for as long as they saw and said the same."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tracegym.app.transcript import Entry, passages
from tracegym.app.viewer.groups import TrainingRun, find_group
from tracegym.app.viewer.source import Source
from tracegym.app.viewer.trajectories import head_of
from tracegym.core.errors import InputError
from tracegym.core.trajectory import Trajectory
from tracegym.engine.tree.trie import shared_length
from tracegym.trainers.grpo.advantages import advantages, rewarded


@dataclass
class _Path:
    number: int
    entries: list[tuple[int, Entry]]


def group_of(source: Source, id: str) -> tuple[TrainingRun, list[Trajectory]] | None:
    if (found := find_group(source, id)) is None:
        return None
    with source.reading() as store:
        return found[0], [_unlabelled(store.get(each.id), each.outcome) for each in found[1]]


def _unlabelled(run: Trajectory, outcome: float | None) -> Trajectory:
    score = None if outcome is None else run.score and run.score.model_copy(update={"outcome": outcome})
    return run.model_copy(update={"score": score})


def rewards_and_advantages(run: TrainingRun, rollouts: list[Trajectory]) -> dict[str, tuple[float, float]]:
    """Each reward and advantage by id, as the trainer computed them. Empty if its weights are not known."""
    weights, scale = run.training.rewards, run.training.settings.get("scale_rewards", True)
    having = [
        each for each in rollouts if each.score and weights and each.score.components.keys() >= {*weights}
    ]
    group = rewarded(having, weights)
    found = advantages([reward for _, reward in group], scale=scale)
    return {each.id: (reward, advantage) for (each, reward), advantage in zip(group, found, strict=True)}


def tree_of(source: Source, key: str) -> dict[str, Any]:
    asked = source.trajectory(key)
    if (found := group_of(source, asked.id)) is None:
        raise InputError(
            f"The trajectory {asked.id!r} is in no group: it is not a rollout of GRPO, or its step was done "
            "again when the training resumed. Choose one under Groups."
        )
    run, rollouts = found
    earned = rewards_and_advantages(run, rollouts)
    paths = [
        _Path(number, [(at // 2 + 1, entry) for at, part in enumerate(passages(each)) for entry in part])
        for number, each in enumerate(rollouts)
    ]
    return {
        "run": run.key,
        "step": asked.tags["step"],
        "task": asked.task and asked.task.id,
        "weights": run.training.rewards,
        "rollouts": [
            head_of(each)
            | dict(zip(("reward", "advantage"), earned.get(each.id, (None, None)), strict=True))
            | {"turns": len(each.steps)}
            for each in rollouts
        ],
        "root": _branch(paths, 0),
    }


def _branch(paths: list[_Path], start: int) -> dict[str, Any]:
    """What these rollouts have in common from `start` on, and the branches into which they then part."""
    end, first = start, paths[0].entries
    while end < len(first) and all(each.entries[end : end + 1] == first[end : end + 1] for each in paths):
        end += 1
    parts = defaultdict[tuple[int, Entry], list[_Path]](list)
    for path in paths:
        if end < len(path.entries):
            parts[path.entries[end]].append(path)
    children = []
    for (_, entry), members in parts.items():
        others = [other.text for _, other in parts if other is not entry and other.kind == entry.kind]
        shared = max(
            (shared_length([*map(ord, entry.text)], [*map(ord, each)]) for each in others), default=0
        )
        children.append(_branch(members, end) | {"shared": entry.text[:shared]})
    return {
        "members": [each.number for each in paths],
        "entries": [{"step": step, **entry._asdict()} for step, entry in first[start:end]],
        "ended": [each.number for each in paths if len(each.entries) == end],
        "children": sorted(children, key=lambda each: -len(each["members"])),
    }
