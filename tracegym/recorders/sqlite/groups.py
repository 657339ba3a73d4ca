"""The groups of rollouts that each step of a store's GRPO trainings compared.

The trainer notes them with their advantages. Where it has not, they are pieced together from the rollouts'
tags: for a step that is under way, a plugin's trainer, or a training by an earlier release.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tracegym.core.groups import Member, ScoredGroup
from tracegym.recorders import tagged_json
from tracegym.recorders.sqlite import schema
from tracegym.recorders.sqlite.reader import StoreReader
from tracegym.recorders.sqlite.rows import from_column, hash_of_id
from tracegym.recorders.sqlite.trainings import Training

_ROLLOUTS = """SELECT number, id, task, CAST(json_extract(head, '$.tags.step') AS INTEGER) AS step,
json_extract(head, '$.score.outcome') FROM trajectories
WHERE instr(head, '"step"') AND json_extract(head, '$.tags.stage') = 'rollout' AND step AND task IS NOT NULL
ORDER BY number"""


class Group(ScoredGroup):
    #: None once all of its rollouts are deleted.
    task: str | None = None
    #: For one that was pieced together, and so has no rewards: whether it has all of its rollouts.
    pieced: Literal["whole", "partial"] | None = None


class _Rollout(NamedTuple):
    number: int
    id: str
    task: str
    step: int
    outcome: float | None


def read(store: StoreReader, trainings: Sequence[Training]) -> dict[int, dict[int, list[Group]]]:
    """By the training's number and the step. Rollouts from before any training are under number 0."""
    with store._reading() as (connection, _):
        rollouts = [
            _Rollout(number, from_column(id), from_column(task), *rest)
            for number, id, task, *rest in connection.execute(_ROLLOUTS)
        ]
        has_groups = schema.has_table(connection, "groups")
        rows = connection.execute("SELECT training, step, body FROM groups").fetchall() if has_groups else []
        unclaimed = {hash_of_id(each.id): each for each in rollouts}
        found = defaultdict[int, dict[int, list[Group]]](dict)
        for training, step, body in rows:
            found[training][step] = [
                _claiming(Group.model_validate(each), unclaimed) for each in tagged_json.loads(body)
            ]
    sizes = {each.number: each.settings.get("rollouts") for each in trainings}
    left = [*unclaimed.values()]
    for training, steps in _by_training_and_step(left, trainings, found).items():
        for step, members in steps.items():
            found[training].setdefault(step, [*_pieced(members, sizes.get(training))])
    return {training: dict(sorted(steps.items())) for training, steps in found.items() if steps}


def _claiming(stored: Group, unclaimed: dict[str, _Rollout]) -> Group:
    """A stored group has only hashes of ids, so that a deleted run leaves no text behind in it."""
    rollouts = [unclaimed.pop(each.id or "", None) for each in stored.members]
    members = [
        member.model_copy(update={"id": rollout and rollout.id})
        for member, rollout in zip(stored.members, rollouts, strict=True)
    ]
    task = next((each.task for each in rollouts if each), None)
    return stored.model_copy(update={"members": members, "task": task})


def _by_training_and_step(
    rollouts: list[_Rollout], trainings: Sequence[Training], noted: dict[int, dict[int, list[Group]]]
) -> dict[int, dict[int, list[_Rollout]]]:
    """A resumed training does its last steps again, and the rollouts that these had before are in none."""
    grpo = [each for each in trainings if each.trainer == "grpo"]
    sittings = sorted((row, each.number) for each in grpo for row in each.sittings)
    rows = [row for row, _ in sittings]
    by_sitting = defaultdict[tuple[int, int], list[_Rollout]](list)
    for rollout in rollouts:
        by_sitting[bisect_left(rows, rollout.number), rollout.step].append(rollout)
    steps = defaultdict[int, dict[int, list[_Rollout]]](dict)
    finished = {each.number: each.history.keys() - noted.get(each.number, {}).keys() for each in grpo}
    for (sitting, step), members in by_sitting.items():
        training = sittings[sitting - 1][1] if sitting else 0
        resumed = any(number == training for _, number in sittings[sitting:])
        if not resumed or step in finished[training]:
            steps[training][step] = members
    return steps


def _pieced(rollouts: list[_Rollout], size: int | None) -> Iterator[Group]:
    """A step may draw one task twice."""
    by_task = defaultdict[str, list[Member]](list)
    for rollout in rollouts:
        by_task[rollout.task].append(Member(id=rollout.id, outcome=rollout.outcome))
    for task, same in by_task.items():
        each, whole = size or len(same), size and not len(same) % size
        for at in range(0, len(same), each):
            yield Group(members=same[at : at + each], task=task, pieced="whole" if whole else "partial")
