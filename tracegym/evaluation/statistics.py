"""Solve rates, intervals and tests, with the task as the unit."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import NormalDist
from typing import Literal, Self

from pydantic import BaseModel, FiniteFloat

from tracegym.core.noun import Noun

_Z = NormalDist().inv_cdf(0.975)
#: Every share of up to 10 attempts is a whole number of these parts.
_PARTS = 2520
_MOST_ADDITIONS = 10_000_000
#: For each task, a value that it shares with the tasks of which it is not independent. Empty if all are.
Groups = Sequence[Hashable]


def wilson(solved: float, tasks: float) -> tuple[float, float]:
    """The 95% Wilson interval: (k + z²/2 ± z·sqrt(k(n-k)/n + z²/4)) / (n + z²)."""
    if tasks == 0:
        return 0.0, 1.0
    z = _Z
    centre, spread = solved + z * z / 2, z * math.sqrt(solved * (tasks - solved) / tasks + z * z / 4)
    low, high = (centre - spread) / (tasks + z * z), (centre + spread) / (tasks + z * z)
    return 0.0 if solved == 0 else low, 1.0 if solved == tasks else high


def share_interval(shares: Sequence[Fraction], groups: Groups = ()) -> tuple[float, float]:
    """The 95% interval for the mean of the tasks' shares of solved attempts: Wilson's, on `_worth`·n."""
    weight = _worth(shares) * independence(groups)
    return wilson(weight * math.fsum(shares), weight * len(shares))


def _worth(values: Sequence[Fraction]) -> float:
    """How many tasks with one attempt each of these is worth: (Σ|x| - n·m² + 1) / (Σx² - n·m² + 1).

    That is the spread that all-or-nothing results would have, over the spread seen. It is 1 where attempts
    always agree. The added 1 keeps a few tasks that happen to be alike from claiming too much.
    """
    each = [*map(float, values)]
    rest = 1 - math.fsum(each) ** 2 / (len(each) or 1)
    return (math.fsum(map(abs, each)) + rest) / (math.fsum(value * value for value in each) + rest)


def kish_weight(members: int, squares: int) -> float:
    """What a member is worth if each group counts as one: Σm / Σm², over the groups' sizes m."""
    return members / squares if squares else 1.0


def independence(groups: Groups) -> float:
    """`kish_weight`, given the group of each member."""
    return kish_weight(len(groups), sum(size**2 for size in Counter(groups).values()))


def pass_at_k(solved: int, attempts: int, k: int) -> Fraction:
    """The chance that any of k attempts solves a task, without bias: 1 - C(n - c, k) / C(n, k)."""
    return 1 - pass_all_k(attempts - solved, attempts, k)


def pass_all_k(solved: int, attempts: int, k: int) -> Fraction:
    """pass^k, the chance that all of k attempts solve a task, without bias: C(c, k) / C(n, k)."""
    return Fraction(math.comb(solved, k), math.comb(attempts, k))


def paired_p_value(gained: int, lost: int) -> float:
    """The exact two-sided McNemar test: 2·P(X ≤ min(gained, lost)), X ~ Binomial(gained + lost, ½)."""
    changed = gained + lost
    tail, term = 0, 1
    for count in range(min(gained, lost) + 1):
        tail, term = tail + term, term * (changed - count) // (count + 1)
    return min(1.0, 2 * tail / (1 << changed))


def sign_flip_p_value(differences: Sequence[Fraction], groups: Groups = ()) -> float:
    """The two-sided paired permutation test: 2·P(Σ ±|d| ≥ |Σd|). With one attempt it is McNemar's.

    Exact, unless so many tasks changed that the normal curve does as well. A group's signs flip together.
    """
    totals = defaultdict[Hashable, Fraction](Fraction)
    for group, each in zip(groups or range(len(differences)), differences, strict=True):
        totals[group] += each
    differences = [*totals.values()]
    parts = min(math.lcm(*(each.denominator for each in differences)), _PARTS)
    steps = [step for each in differences if each and (step := round(each * parts))]
    unit = math.gcd(*steps)
    gains, losses = (
        [step // unit for step in steps if step > 0],
        [-step // unit for step in steps if step < 0],
    )
    sizes, smaller = gains + losses, min(sum(gains), sum(losses))
    if all(size == 1 for size in sizes):
        return paired_p_value(len(gains), len(losses))
    if len(sizes) * smaller > _MOST_ADDITIONS:
        deviation = math.sqrt(sum(size**2 for size in sizes))
        return min(1.0, math.erfc((sum(sizes) - 2 * smaller - 1) / deviation / math.sqrt(2)))
    chances = [1.0] + [0.0] * smaller  # of each total of the sizes that get a plus
    for size in sizes:
        chances = [(stay + move) / 2 for stay, move in zip(chances, [0.0] * size + chances, strict=False)]
    return min(1.0, 2 * math.fsum(chances))


def paired_counts(differences: Sequence[Fraction], groups: Groups = ()) -> tuple[float, float, float]:
    """The tasks gained, lost and in all, with one attempt each, that these differences are worth."""
    weight = _worth(differences) * independence(groups)
    gained, lost = (math.fsum(max(0.0, sign * float(each)) for each in differences) for sign in (1, -1))
    return weight * gained, weight * lost, weight * len(differences)


def paired_interval(gained: float, lost: float, tasks: float) -> tuple[float, float]:
    """Tango's 95% score interval for a difference of paired rates: every d with |`_score`| ≤ z."""
    if tasks == 0:
        return -1.0, 1.0
    return _lower_bound(gained, lost, tasks), -_lower_bound(lost, gained, tasks)


def tasks_needed(gained: float, lost: float, tasks: float, margin: float) -> int | None:
    """The fewest tasks that put the interval above -margin, at the same shares gained and lost.

    None when the difference itself is not above it. The score grows as sqrt(n), so n = tasks·(z / score)².
    """
    if gained - lost + tasks * margin <= 1e-9:
        return None
    return math.floor(tasks * (_Z / _score(gained, lost, tasks, -margin)) ** 2) + 1


def _score(gained: float, lost: float, tasks: float, d: float) -> float:
    """(gained - lost - n·d) / sqrt(n·(2q + d(1 - d))), where q is the likeliest chance of a loss given d."""
    linear = (2 * tasks - gained + lost) * d - gained - lost
    q = (math.sqrt(max(0.0, linear**2 + 8 * tasks * lost * d * (1 - d))) - linear) / (4 * tasks)
    return (gained - lost - tasks * d) / math.sqrt(max(tasks * (2 * q + d * (1 - d)), 1e-300))


def _lower_bound(gained: float, lost: float, tasks: float) -> float:
    low, high = -1.0, (gained - lost) / tasks
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _score(gained, lost, tasks, middle) > _Z else (low, middle)
    return low


class Outcome(BaseModel):
    """What the statistics need of a `TaskResult`. Older and newer files have other fields as well."""

    task: str
    outcome: FiniteFloat | None
    solved: bool
    family: str | None = None
    difficulty: int | None = None
    content: str | None = None
    fingerprint: str | None = None
    label: str | None = None
    group: str | None = None
    cut_off: bool = False
    answer_edited: bool = False

    @property
    def unit(self) -> Hashable:
        """Equal for results that are not independent."""
        return self.group or (self.task, self.content, self.fingerprint)


@dataclass(frozen=True)
class Attempts:
    """The attempts at one task."""

    #: The first that was scored, if any was.
    first: Outcome
    scored: int
    solved: int

    @property
    def share(self) -> Fraction:
        return Fraction(self.solved, self.scored)


class Rate(Noun):
    tasks: int
    #: The sum of the tasks' shares: a whole number, unless a task was solved in only some attempts.
    solved: int | float
    rate: float | None
    ci95: tuple[float, float]

    @classmethod
    def of(cls, shares: Sequence[Fraction], groups: Groups = ()) -> Self:
        total = Fraction(sum(shares))
        return cls(
            tasks=len(shares),
            solved=int(total) if total.denominator == 1 else float(total),
            rate=float(total / len(shares)) if shares else None,
            ci95=share_interval(shares, groups),
        )

    @classmethod
    def over(cls, tasks: Sequence[Attempts]) -> Self:
        return cls.of([each.share for each in tasks], [each.first.unit for each in tasks])


class Spread(Noun):
    median: float
    mean: float
    most: int

    @classmethod
    def of(cls, counts: Sequence[int]) -> Self | None:
        if not counts:
            return None
        return cls(median=statistics.median(counts), mean=statistics.fmean(counts), most=max(counts))


def _task_numbers(outcomes: Sequence[Outcome], attempts: int) -> list[int]:
    """Equal for the attempts at one task."""
    if attempts <= 1:
        return list(range(len(outcomes)))
    numbers: dict[object, int] = {}
    return [numbers.setdefault((one.task, one.content, one.fingerprint), len(numbers)) for one in outcomes]


def by_task(outcomes: Sequence[Outcome], attempts: int) -> list[Attempts]:
    groups = defaultdict[int, list[Outcome]](list)
    for number, outcome in zip(_task_numbers(outcomes, attempts), outcomes, strict=True):
        groups[number].append(outcome)
    tasks = []
    for group in groups.values():
        scored = [each for each in group if each.outcome is not None]
        tasks.append(Attempts((scored or group)[0], len(scored), sum(each.solved for each in scored)))
    return tasks


def rates_by(tasks: Sequence[Attempts], field: Literal["family", "difficulty"]) -> dict[str, Rate]:
    groups = defaultdict[str, list[Attempts]](list)
    for task in tasks:
        if (name := getattr(task.first, field)) not in (None, ""):
            groups[str(name)].append(task)
    return {name: Rate.over(members) for name, members in groups.items()}


def pass_rates(
    tasks: Sequence[Attempts], attempts: int, chance: Callable[[int, int, int], Fraction]
) -> dict[str, Rate]:
    """For each k, over the tasks that have k scored attempts or more."""
    rates = {}
    for k in range(1, attempts + 1):
        enough = [task for task in tasks if task.scored >= k]
        chances = [chance(task.solved, task.scored, k) for task in enough]
        rates[str(k)] = Rate.of(chances, [task.first.unit for task in enough])
    return rates
