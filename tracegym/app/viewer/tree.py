"""A GRPO group as a tree: rollouts share a branch for as long as they saw and said the same."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tracegym.app.transcript import Entry, passages
from tracegym.app.viewer.groups import find_group
from tracegym.app.viewer.source import Source
from tracegym.app.viewer.trajectories import head_of
from tracegym.core.errors import InputError
from tracegym.core.groups import Member
from tracegym.core.trajectory import Trajectory
from tracegym.engine.tree.trie import shared_length


@dataclass
class _Path:
    number: int
    entries: list[tuple[int, Entry]]


def tree_of(source: Source, key: str) -> dict[str, Any]:
    asked = source.trajectory(key)
    if (placed := find_group(source, asked.id)) is None:
        raise InputError(
            f"The trajectory {asked.id!r} is in no group: it is not a rollout of GRPO, or its step was done "
            "again when the training resumed. Choose one under Groups."
        )
    run, step, group = placed
    with source.reading() as store:
        runs = {number: store.get(each.id) for number, each in enumerate(group.members) if each.id}
    paths = [
        _Path(number, [(at // 2 + 1, entry) for at, part in enumerate(passages(each)) for entry in part])
        for number, each in runs.items()
    ]
    return group.model_dump(include={"task", "mean", "deviation"}) | {
        "run": run.key,
        "step": step,
        "weights": run.training.rewards,
        "settings": placed.settings.model_dump(include={"advantages", "scale_rewards"}),
        "recomputed": bool(group.pieced),
        "why_no_advantages": placed.why_no_advantages,
        "rollouts": [_rollout(each, runs.get(number)) for number, each in enumerate(group.members)],
        "root": _branch(paths, 0),
    }


def _rollout(member: Member, run: Trajectory | None) -> dict[str, Any]:
    """As the trainer had it, also once it is labelled or deleted."""
    known = head_of(run) | {"components": run.score.components if run.score else {}} if run else {}
    return known | member.model_dump(include={"outcome", "reward", "advantage"})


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
