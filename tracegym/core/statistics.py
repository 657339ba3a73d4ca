"""Intervals and tests for solve rates."""

import math
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson(solved: int, tasks: int) -> tuple[float, float]:
    """The 95% Wilson interval: (k + z²/2 ± z·sqrt(k(n-k)/n + z²/4)) / (n + z²)."""
    if tasks == 0:
        return 0.0, 1.0
    z = _Z
    centre, spread = solved + z * z / 2, z * math.sqrt(solved * (tasks - solved) / tasks + z * z / 4)
    low, high = (centre - spread) / (tasks + z * z), (centre + spread) / (tasks + z * z)
    return 0.0 if solved == 0 else low, 1.0 if solved == tasks else high


def paired_p_value(gained: int, lost: int) -> float:
    """The exact two-sided McNemar test: 2·P(X ≤ min(gained, lost)), X ~ Binomial(gained + lost, ½)."""
    changed = gained + lost
    tail, term = 0, 1
    for count in range(min(gained, lost) + 1):
        tail, term = tail + term, term * (changed - count) // (count + 1)
    return min(1.0, 2 * tail / (1 << changed))


def paired_interval(gained: float, lost: float, tasks: float) -> tuple[float, float]:
    """Tango's 95% score interval for a difference of paired rates: every d with |`_score`| ≤ z."""
    if tasks == 0:
        return -1.0, 1.0
    return _lower_bound(gained, lost, tasks), -_lower_bound(lost, gained, tasks)


def tasks_needed(gained: int, lost: int, tasks: int, margin: float) -> int | None:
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
