"""A solve rate with its interval, and the result of each task behind it."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

from tracegym.core.confusion import Commonest, confusion_of
from tracegym.core.noun import Noun
from tracegym.core.splits import content_hash
from tracegym.core.statistics import wilson
from tracegym.core.trajectory import Status, Trajectory


class TaskResult(Noun):
    task: str
    family: str | None
    difficulty: int | None
    trajectory: str
    status: Status
    #: None when the episode was not scored.
    outcome: float | None
    solved: bool
    turns: int
    error: str | None
    #: A hash of the prompt and input, by which `compare` knows that two runs had the same task.
    content: str | None = None
    label: str | None = None


class Evaluation(Noun):
    """`tasks` counts scored episodes. An `infra_error` is counted apart, and is in no rate."""

    tasks: int
    solved: int
    rate: float | None
    ci95: tuple[float, float]
    infra_errors: int
    #: Answers on which the verifier raised. They count as unsolved.
    verifier_errors: int
    statuses: dict[str, int]
    #: Calls to the user's own tools that had no recorded result, and calls that were stopped.
    unrecorded_calls: int = 0
    blocked_calls: int = 0
    unrecorded_by_tool: dict[str, int] = {}
    blocked_by_tool: dict[str, int] = {}
    #: Where every task has choices and a label: see `Confusion`.
    confusion: dict[str, dict[str, int]] | None = None
    recall: dict[str, float] | None = None
    commonest: Commonest | None = None
    #: The options that repeat the run.
    settings: dict[str, Any] = {}
    results: list[TaskResult]

    def to_json(self) -> str:
        # Not pydantic's own writer, which refuses the lone surrogates that an error's text can hold.
        return json.dumps(self.model_dump(), indent=2) + "\n"

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], **settings: Any) -> Self:
        results = [
            TaskResult(
                task=each.task.id,
                family=each.task.family,
                difficulty=each.task.difficulty,
                trajectory=each.id,
                status=each.status,
                outcome=each.score.outcome if each.score else None,
                solved=each.solved,
                turns=len(each.steps),
                error=each.error,
                content=content_hash(each.task),
                label=each.score.answer if each.score else None,
            )
            for each in trajectories
            if each.task is not None
        ]
        tasks = sum(result.outcome is not None for result in results)
        solved = sum(result.solved for result in results)
        statuses = Counter[str](result.status for result in results)
        unrecorded, blocked = (_calls(trajectories, source) for source in ("unrecorded", "blocked"))
        return cls(
            tasks=tasks,
            solved=solved,
            rate=solved / tasks if tasks else None,
            ci95=wilson(solved, tasks),
            infra_errors=statuses["infra_error"],
            verifier_errors=sum(each.status == "done" and bool(each.error) for each in results),
            statuses=dict(statuses),
            unrecorded_calls=unrecorded.total(),
            blocked_calls=blocked.total(),
            unrecorded_by_tool=dict(unrecorded.most_common()),
            blocked_by_tool=dict(blocked.most_common()),
            settings=settings,
            results=results,
            **dict(confusion_of(trajectories) or ()),
        )


def _calls(trajectories: Sequence[Trajectory], source: str) -> Counter[str]:
    return Counter(call.name for each in trajectories for call in each.tool_results if call.source == source)
