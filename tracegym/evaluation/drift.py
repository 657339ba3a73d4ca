"""Whether a deployed small model does worse of late: shares that are added up run by run, and their tests."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date

from tracegym.evaluation.statistics import kish_weight, wilson

#: "Of late" is tried as each of these numbers of days, up to the last day with a call.
_WINDOWS = (1, 7, 14, 28)
#: The level of each one-sided test. With one for each window, a false alarm has a chance of at most 4%.
_LEVEL = 0.01
#: With enough calls any rise is significant. One of less than this is not worth an alarm.
_LEAST_RISE = 0.02


@dataclass(frozen=True)
class Count:
    """So many `hits` among so many `calls`. A run's calls are not independent, so each run counts as one."""

    hits: int = 0
    calls: int = 0
    #: Σm², over the number of calls m of each run.
    squares: int = 0

    def __add__(self, other: "Count") -> "Count":
        return Count(self.hits + other.hits, self.calls + other.calls, self.squares + other.squares)

    def __sub__(self, other: "Count") -> "Count":
        return Count(self.hits - other.hits, self.calls - other.calls, self.squares - other.squares)

    @property
    def share(self) -> float:
        return self.hits / self.calls

    @property
    def worth(self) -> tuple[float, float]:
        """The independent hits and calls that these are worth."""
        weight = kish_weight(self.calls, self.squares)
        return self.hits * weight, self.calls * weight

    @property
    def ci95(self) -> tuple[float, float]:
        return wilson(*self.worth)


def drift(
    model: str, wrong: Mapping[date, Count], fell_back: Mapping[date, Count], promise: float | None
) -> Iterator[str]:
    """A sentence for each sign. `wrong` counts the audits that disagreed, by day."""
    last = max([*wrong, *fell_back])

    def audits(since: date, late: Count) -> str:
        return (
            f"Since {since}, the replies of {model} that were kept and audited agreed in "
            f"{late.calls - late.hits:,} of {late.calls:,} calls ({1 - late.share:.1%})"
        )

    if promise is not None and (found := _of_late(wrong, last, lambda late, _: _above(late, 1 - promise))):
        yield f"{audits(*found[:2])}, which is less than the {promise * 100:g}% that was promised."
    elif found := _of_late(wrong, last, _higher):
        yield f"{audits(*found[:2])}, down from {1 - found[2].share:.1%} before."
    if found := _of_late(fell_back, last, lambda late, before: _higher(late, before, _LEAST_RISE)):
        since, late, before = found
        yield (
            f"Since {since}, {model} fell back in {late.hits:,} of {late.calls:,} calls ({late.share:.1%}), "
            f"up from {before.share:.1%} before."
        )


def _of_late(
    days: Mapping[date, Count], last: date, is_bad: Callable[[Count, Count], bool]
) -> tuple[date, Count, Count] | None:
    """The first day of a window that is bad, its count, and the count of all before it.

    A longer window is taken if the days that it adds are bad by themselves.
    """
    whole = sum(days.values(), Count())
    shorter: list[Count] = []
    found: tuple[date, Count, Count] | None = None
    for length in _WINDOWS:
        inside = [day for day in days if (last - day).days < length]
        late = sum((days[day] for day in inside), Count())
        if any(_higher(late - each, each) for each in shorter) and not found:
            break  # it has recovered, as after a new training
        added = late - found[1] if found else late
        if added.calls and is_bad(added, whole - late):
            found = min(inside), late, whole - late
        shorter.append(late)
    return found


def _above(count: Count, rate: float) -> bool:
    """The exact binomial test. A normal curve would raise an alarm at one miss in eight."""
    hits, calls = map(round, count.worth)
    if not 0 < rate < 1:
        return rate <= 0 < count.hits
    logs = (
        _log_comb(calls, k) + k * math.log(rate) + (calls - k) * math.log1p(-rate)
        for k in range(hits, calls + 1)
    )
    return hits > calls * rate and _is_rare(logs)


def _higher(one: Count, other: Count, by: float = 0.0) -> bool:
    """Fisher's exact test, of whether the first share is above the second."""
    if not (one.calls and other.calls) or one.share <= other.share + by:
        return False
    (hits, calls), (others, other_calls) = map(round, one.worth), map(round, other.worth)
    total = hits + others
    return _is_rare(
        _log_comb(calls, k) + _log_comb(other_calls, total - k) - _log_comb(calls + other_calls, total)
        for k in range(hits, min(calls, total) + 1)
    )


def _is_rare(logs: Iterator[float]) -> bool:
    """Whether a tail is below the level, given the logarithms of its terms, which fall."""
    tail = 0.0
    for each in logs:
        tail += (term := math.exp(each))
        if tail >= _LEVEL or term < 1e-12:
            break
    return tail < _LEVEL


def _log_comb(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
