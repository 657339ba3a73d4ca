"""Intervals and tests for solve rates."""

import math
from statistics import NormalDist


def wilson(solved: int, tasks: int) -> tuple[float, float]:
    """The 95% Wilson interval: (k + z²/2 ± z·sqrt(k(n-k)/n + z²/4)) / (n + z²)."""
    if tasks == 0:
        return 0.0, 1.0
    z = NormalDist().inv_cdf(0.975)
    centre, spread = solved + z * z / 2, z * math.sqrt(solved * (tasks - solved) / tasks + z * z / 4)
    low, high = (centre - spread) / (tasks + z * z), (centre + spread) / (tasks + z * z)
    return 0.0 if solved == 0 else low, 1.0 if solved == tasks else high


def paired_p_value(gained: int, lost: int) -> float:
    """The exact two-sided McNemar test: 2·P(X ≤ min(gained, lost)), X ~ Binomial(gained + lost, ½)."""
    changed = gained + lost
    tail = sum(math.comb(changed, count) for count in range(min(gained, lost) + 1))
    return min(1.0, 2 * tail / (1 << changed))
