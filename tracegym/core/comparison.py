"""Two evaluations of the same tasks, compared task by task."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, FiniteFloat

from tracegym.core.answers import label_key
from tracegym.core.errors import InputError, warn
from tracegym.core.noun import Noun
from tracegym.core.statistics import paired_interval, paired_p_value, tasks_needed

_REMEDY = "Evaluate both again, with the same --benchmark, --split, --seed, --difficulty and --tasks."


class Outcome(BaseModel):
    """What a comparison needs of a `TaskResult`. Older and newer files have other fields as well."""

    task: str
    outcome: FiniteFloat | None
    solved: bool
    family: str | None = None
    difficulty: int | None = None
    content: str | None = None
    label: str | None = None


class Outcomes(BaseModel):
    """What a comparison needs of an `Evaluation`."""

    results: list[Outcome]
    settings: dict[str, Any] = {}


class Comparison(Noun):
    #: Tasks that were scored in both runs, and how many of them each run solved.
    tasks: int
    solved_a: int
    solved_b: int
    #: B's rate minus A's, with Tango's score interval.
    difference: float
    ci95: tuple[float, float]
    #: Exact McNemar, two-sided.
    p_value: float
    #: Solved by B alone, and by A alone.
    gained: int
    lost: int
    gained_tasks: list[str]
    lost_tasks: list[str]
    #: Tasks that either run could not score. They are left out of both.
    infra_errors: int
    margin: float | None = None
    #: Is B no worse than A by more than the margin?
    verdict: Literal["yes", "no", "too few tasks"] | None = None
    #: With too few tasks: how many in all would give a yes at these rates. None if no number would.
    tasks_needed: int | None = None

    @classmethod
    def of(cls, a: Outcomes, b: Outcomes, margin: float | None = None) -> Self:
        if margin is not None and not (isinstance(margin, int | float) and 0 <= margin < 1):
            raise InputError(f"The margin is {margin!r}. Give a share from 0 to below 1: 0.05 is 5 points.")
        everything = _pairs(a.results, b.results)
        pairs = [pair for pair in everything if all(each.outcome is not None for each in pair)]
        if not pairs:
            raise InputError("No task was scored in both runs. Mend their infra errors, and evaluate again.")
        if (verifier := a.settings.get("verifier")) != (other := b.settings.get("verifier")):
            warn(f"A's verifier was {verifier or 'the default'}, and B's was {other or 'the default'}.")
        gained = [new.task for old, new in pairs if new.solved and not old.solved]
        lost = [new.task for old, new in pairs if old.solved and not new.solved]
        counts = len(gained), len(lost), len(pairs)
        low, high = paired_interval(*counts)
        judged: dict[str, Any] = {}
        if margin is not None:
            verdict = "yes" if low > -margin else "no" if high < -margin else "too few tasks"
            needed = tasks_needed(*counts, margin) if verdict == "too few tasks" else None
            judged = {"margin": margin, "verdict": verdict, "tasks_needed": needed}
        return cls(
            tasks=len(pairs),
            solved_a=sum(old.solved for old, _ in pairs),
            solved_b=sum(new.solved for _, new in pairs),
            difference=(len(gained) - len(lost)) / len(pairs),
            ci95=(low, high),
            p_value=paired_p_value(len(gained), len(lost)),
            gained=len(gained),
            lost=len(lost),
            gained_tasks=gained,
            lost_tasks=lost,
            infra_errors=len(everything) - len(pairs),
            **judged,
        )


def _pairs(a: Sequence[Outcome], b: Sequence[Outcome]) -> list[tuple[Outcome, Outcome]]:
    first, second = Counter(map(_id, a)), Counter(map(_id, b))
    if first != second:
        sides = (("A", [*(first - second).elements()]), ("B", [*(second - first).elements()]))
        only = "; ".join(f"{len(ids)} only in {name}, such as {ids[0]!r}" for name, ids in sides if ids)
        raise InputError(f"The two runs are on different tasks: {only}. {_REMEDY}")
    pairs = list(zip(*(sorted(run, key=_id) for run in (a, b)), strict=True))
    if ids := [old.task for old, new in pairs if not _same_task(old, new)]:
        raise InputError(
            f"The two runs are on different tasks: {len(ids)} have the same id and other content, "
            f"such as {ids[0]!r}. {_REMEDY}"
        )
    labelled = ((old.task, old.label, new.label) for old, new in pairs if old.label and new.label)
    if ids := [task for task, old, new in labelled if label_key(old) != label_key(new)]:
        raise InputError(f"{len(ids)} labels changed between the two runs, such as {ids[0]!r}. {_REMEDY}")
    if not all(each.content for each in (*a, *b)):
        warn("A result has no hashes of its tasks' content, so tasks are matched by their ids alone.")
    if len(first) < len(a):
        warn(
            "Some tasks were run more than once. The test takes each run for a task, and so claims too much."
        )
    return pairs


def _id(outcome: Outcome) -> str:
    return unicodedata.normalize("NFC", outcome.task)


def _same_task(old: Outcome, new: Outcome) -> bool:
    hashed = old.content is not None and new.content is not None
    same_kind = (old.family, old.difficulty) == (new.family, new.difficulty)
    return same_kind and (old.content == new.content or not hashed)
