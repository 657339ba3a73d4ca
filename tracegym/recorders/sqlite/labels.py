"""A label that came after its run began, and what is left when one label corrects another."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from tracegym.core.trajectory import Score, Trajectory
from tracegym.core.verifiers import matches
from tracegym.recorders import exact


@dataclass(frozen=True)
class Label:
    #: None leaves it to whether the run's answer matches, so that it is right whenever the run ends.
    outcome: float | None
    #: None says nothing about the expected answer, and "" removes it.
    answer: str | None
    at: float
    #: Earlier than `at` if only the outcome was corrected since.
    answered_at: float

    @classmethod
    def given(cls, outcome: float | None, answer: str | None, after: "Label | None") -> "Label":
        """A new label, later than the one it corrects even if that came from a machine with a fast clock."""
        now = max(time.time(), math.nextafter(after.at, math.inf) if after else 0.0)
        return cls(outcome, answer, now, now).joined(after)

    def joined(self, other: "Label | None") -> "Label":
        """The later label, with the latest answer that either gives. Their order does not matter."""
        if other is None:
            return self
        later = max(self, other, key=lambda each: (each.at, each.dumps()))
        answered = [each for each in (self, other) if each.answer is not None] or [later]
        last = max(answered, key=lambda each: (each.answered_at, each is later))
        return replace(later, answer=last.answer, answered_at=last.answered_at)

    def score(self, run: Trajectory, judge: Callable[[Trajectory, str], float]) -> Score:
        """The run's own score with this label over it."""
        own = run.score or Score(outcome=0)
        answer = own.answer if self.answer is None else self.answer or None
        outcome = judge(run, answer or "") if self.outcome is None else self.outcome
        return Score(**vars(own) | {"outcome": float(outcome), "answer": answer})

    def dumps(self) -> str:
        fields = {
            "outcome": self.outcome,
            "answer": self.answer,
            "answered_at": None if self.answered_at == self.at else self.answered_at,
        }
        return exact.dumps({name: value for name, value in fields.items() if value is not None})

    @classmethod
    def loads(cls, text: str, at: float | None) -> Self:
        fields, at = exact.loads(text), at or 0.0
        # Version 1 wrote null for a label that left no expected answer.
        answer = (fields["answer"] or "") if "answer" in fields else None
        return cls(fields.get("outcome"), answer, at, fields.get("answered_at", at))


def agrees(run: Trajectory, answer: str) -> bool:
    """Whether the run gave this answer, by all that one run can tell."""
    return run.answer is not None and matches(run.answer, answer, (run.task and run.task.choices) or ())
