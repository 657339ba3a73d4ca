"""A solve rate with its interval, and the result of each task behind it."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

from tracegym.core.noun import Noun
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
            )
            for each in trajectories
            if each.task is not None
        ]
        tasks = sum(result.outcome is not None for result in results)
        solved = sum(result.solved for result in results)
        statuses = Counter[str](result.status for result in results)
        return cls(
            tasks=tasks,
            solved=solved,
            rate=solved / tasks if tasks else None,
            ci95=wilson(solved, tasks),
            infra_errors=statuses["infra_error"],
            verifier_errors=sum(each.status == "done" and bool(each.error) for each in results),
            statuses=dict(statuses),
            settings=settings,
            results=results,
        )
