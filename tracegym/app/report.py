"""What a run writes to `report.json`."""

from typing import Self

from tracegym.core.evaluation import Evaluation
from tracegym.core.noun import Noun
from tracegym.core.statistics import paired_p_value


class StageResult(Evaluation):
    """A stage's evaluation, and how it differs from that of the stage before, task by task."""

    name: str
    #: For the stage's training and its evaluation.
    seconds: float
    gained: list[str] = []
    lost: list[str] = []
    p_value: float | None = None

    @classmethod
    def following(cls, before: Evaluation | None, name: str, evaluation: Evaluation, seconds: float) -> Self:
        if before is None:
            return cls(name=name, seconds=seconds, **dict(evaluation))
        was = {each.task: each.solved for each in before.results if each.outcome is not None}
        paired = [each for each in evaluation.results if each.outcome is not None and each.task in was]
        gained = [each.task for each in paired if each.solved and not was[each.task]]
        lost = [each.task for each in paired if was[each.task] and not each.solved]
        p_value = paired_p_value(len(gained), len(lost))
        return cls(name=name, seconds=seconds, gained=gained, lost=lost, p_value=p_value, **dict(evaluation))


class Report(Noun):
    seconds: float
    seed: int
    folder: str
    teacher: str
    stages: list[StageResult]
