"""For tasks with choices: which label was taken for which, and the score of a constant answer."""

from collections import Counter
from collections.abc import Sequence

from tracegym.core.noun import Noun
from tracegym.core.trajectory import Trajectory
from tracegym.core.verifiers import Matcher, label_key
from tracegym.evaluation.statistics import Attempts, paired_counts, paired_interval, sign_flip_p_value

#: The column for an unsolved answer that is no other choice, and for a run with no answer.
OTHER = "(other)"
#: Past this, each task has options of its own, as in a quiz, and a table would say nothing.
_MOST_COLUMNS = 100


class Commonest(Noun):
    """Always giving the commonest label of these very tasks, which no other constant answer beats.

    It solves the tasks that have it as their label. A user's verifier is not asked.
    """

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


def confusion_of(runs: Sequence[Trajectory], tasks: Sequence[Attempts]) -> Confusion | None:
    """None unless every scored run has choices and a label: a table of some of them would mislead.

    `tasks` are the scored tasks of these runs. The table counts their attempts.
    """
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
    matcher = Matcher.learn((run.answer, label) for run, label in rows if run.solved)
    cells = Counter[tuple[str, str]]()
    for run, label in rows:
        said = matcher.chosen(run.answer, spelt.values())
        # The verifier has the last word, so the diagonal holds exactly the solved tasks.
        cells[label, label if run.solved else said if said not in (None, label) else OTHER] += 1
    sizes = Counter(label for _, label in rows)
    labels = [name for name in spelt.values() if name in sizes]
    columns = [*spelt.values(), OTHER]
    counts = Counter(label_key(each.first.label or "") for each in tasks)
    return Confusion(
        confusion={label: {said: cells[label, said] for said in columns} for label in labels},
        recall={label: cells[label, label] / sizes[label] for label in labels},
        commonest=_commonest(max(labels, key=lambda label: counts[label_key(label)]), tasks),
    )


def _commonest(answer: str, tasks: Sequence[Attempts]) -> Commonest:
    hits = [label_key(each.first.label or "") == label_key(answer) for each in tasks]
    differences = [each.share - hit for each, hit in zip(tasks, hits, strict=True)]
    groups = [each.first.unit for each in tasks]
    return Commonest(
        answer=answer,
        solved=sum(hits),
        rate=sum(hits) / len(tasks),
        difference=float(sum(differences) / len(tasks)),
        ci95=paired_interval(*paired_counts(differences, groups)),
        gained=sum(each > 0 for each in differences),
        lost=sum(each < 0 for each in differences),
        p_value=sign_flip_p_value(differences, groups),
    )
