"""For tasks with choices: which label was taken for which, and the score of a constant answer."""

from collections import Counter
from collections.abc import Sequence

from tracegym.core.answers import answer_field, chosen, label_key
from tracegym.core.noun import Noun
from tracegym.core.statistics import paired_interval, paired_p_value
from tracegym.core.trajectory import Trajectory

#: The column for an unsolved answer that is no other choice, and for a run with no answer.
OTHER = "(other)"
#: Past this, each task has options of its own, as in a quiz, and a table would say nothing.
_MOST_COLUMNS = 100


class Commonest(Noun):
    """Always giving the commonest label of these very tasks, which no other constant answer beats."""

    answer: str
    solved: int
    rate: float
    #: The model's rate minus that one, tested task by task as `compare` does.
    difference: float
    ci95: tuple[float, float]
    gained: int
    lost: int
    p_value: float


class Confusion(Noun):
    #: For each label, how often each answer was given.
    confusion: dict[str, dict[str, int]]
    #: For each label, the share of its tasks that were solved.
    recall: dict[str, float]
    commonest: Commonest


def confusion_of(runs: Sequence[Trajectory]) -> Confusion | None:
    """None unless every scored run has choices and a label: a table of some of them would mislead."""
    spelt, rows = dict[str, str](), list[tuple[Trajectory, str]]()
    for run in runs:
        if run.score is not None:
            if run.task is None or not run.task.choices or run.score.answer is None:
                return None
            for name in (*run.task.choices, run.score.answer):
                spelt.setdefault(label_key(name), name)
            rows.append((run, spelt[label_key(run.score.answer)]))
    if not rows or len(spelt) > _MOST_COLUMNS:
        return None
    field = answer_field((run.answer, label) for run, label in rows if run.solved)
    cells = Counter[tuple[str, str]]()
    for run, label in rows:
        said = chosen(run.answer, spelt.values(), field)
        # The verifier has the last word, so the diagonal holds exactly the solved tasks.
        cells[label, label if run.solved else said if said not in (None, label) else OTHER] += 1
    sizes = Counter(label for _, label in rows)
    labels = [name for name in spelt.values() if name in sizes]
    columns = [*spelt.values(), OTHER]
    return Confusion(
        confusion={label: {said: cells[label, said] for said in columns} for label in labels},
        recall={label: cells[label, label] / sizes[label] for label in labels},
        commonest=_commonest(max(labels, key=sizes.__getitem__), rows),
    )


def _commonest(answer: str, rows: Sequence[tuple[Trajectory, str]]) -> Commonest:
    solved = sum(label == answer for _, label in rows)
    gained = sum(run.solved and label != answer for run, label in rows)
    lost = sum(not run.solved and label == answer for run, label in rows)
    return Commonest(
        answer=answer,
        solved=solved,
        rate=solved / len(rows),
        difference=(gained - lost) / len(rows),
        ci95=paired_interval(gained, lost, len(rows)),
        gained=gained,
        lost=lost,
        p_value=paired_p_value(gained, lost),
    )
