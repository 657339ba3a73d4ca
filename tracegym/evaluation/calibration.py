"""Which of a small model's replies to keep, so that they agree with a large model's at a promised rate."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tracegym.core.checkpoint import Calibration
from tracegym.core.malformed import faults_in
from tracegym.core.trajectory import Route, Step, spoilt_by
from tracegym.evaluation.agreement import is_free_text
from tracegym.evaluation.statistics import independence, kish_weight

#: The chance that a promise is false, at most.
RISK = 0.05
#: Each further search for a threshold begins with this many times the runs of the one before.
_GROWTH = 4


class Call(NamedTuple):
    """The small model's reply to one validation call."""

    #: Equal for calls that are not independent, as those of one run.
    run: Hashable
    #: None for a reply that is never kept.
    confidence: float | None
    agrees: bool


def flaw_of(step: Step) -> Route | None:
    """What speaks against keeping the reply, however sure the model is."""
    if spoilt_by(step.finish_reason):
        return "cut_off" if step.finish_reason == "length" else "failed"
    if faults_in(step):
        return "malformed"
    return "free_text" if is_free_text(step.output) else None


def route_of(step: Step, calibration: Calibration) -> Route:
    """`kept`, or why the small model's reply must not be used."""
    return route_by(step.confidence, flaw_of(step), calibration)


def route_by(confidence: float | None, flaw: Route | None, calibration: Calibration) -> Route:
    if flaw and not (flaw == "free_text" and calibration.free_text):
        return flaw
    if calibration.threshold is None or confidence is None or confidence < calibration.threshold:
        return "unsure"
    return "kept"


def threshold_for(calls: Sequence[Call], agreement: float) -> Calibration:
    """The lowest threshold at which the calls kept agree at least this often, with 95% confidence.

    Thresholds are tested from the highest down, until one fails, which needs no correction for their number.
    One early mistake would end such a search, so a large sample has several, which share the risk. Where
    each begins depends on the confidences alone.
    """
    cuts = [*_cuts(calls)]
    most, least = (cuts[-1].runs if cuts else 0.0), runs_needed(agreement)
    searches = 1
    while runs_needed(agreement, RISK / (searches + 1)) * _GROWTH**searches <= most:
        searches += 1
    risk, passed = RISK / searches, list[_Cut]()
    for search in range(searches):
        start = runs_needed(agreement, risk) * _GROWTH**search
        for cut in (each for each in cuts if each.runs >= start):
            if _chance_of_so_few(cut.runs * cut.wrong / cut.kept, cut.runs, 1 - agreement) > risk:
                break
            passed.append(cut)
    if passed:
        # Every one of them keeps the promise. To go lower for nothing but mistakes would gain nothing.
        best = max(passed, key=lambda each: (each.kept - each.wrong, each.threshold))
        counts = {"calls": len(calls), "kept": best.kept, "agreed": best.kept - best.wrong}
        return Calibration.model_validate({"threshold": best.threshold, "agreement": agreement, **counts})
    runs = len(calls) * independence([each.run for each in calls])
    promise = f"To promise {100 * agreement:g}% agreement"
    if runs < least:
        shortfall = (
            f"{promise} takes at least {least} independent validation runs, and these are worth "
            f"{math.floor(runs)}. A tenth of all runs are for validation, so record {12 * least:,} or more."
        )
    elif most < least:
        shortfall = (
            f"{promise} takes usable replies in at least {least} validation runs. The small model's are "
            f"worth {math.floor(most)}, as the others were cut off, malformed or free text. "
            "Train on more runs."
        )
    else:
        surest = next(each for each in cuts if each.runs >= runs_needed(agreement, risk))
        shortfall = (
            f"{promise} takes more than the small model showed: its {surest.kept} surest validation replies "
            f"disagreed {surest.wrong} times. Record more runs, train a larger model, or promise less."
        )
    return Calibration(threshold=None, agreement=agreement, calls=len(calls), shortfall=shortfall)


def runs_needed(agreement: float, risk: float = RISK) -> int:
    """If none of them disagrees: the least n with agreement ** n ≤ risk."""
    return math.ceil(math.log(risk) / math.log(agreement))


class _Cut(NamedTuple):
    threshold: float
    kept: int
    wrong: int
    #: What the calls kept are worth, if those of a run always stand or fall together.
    runs: float


def _cuts(calls: Sequence[Call]) -> Iterator[_Cut]:
    """Each threshold that keeps another set of calls, the highest first."""
    usable = [(each.confidence, each) for each in calls if each.confidence is not None]
    sizes, kept, wrong, squares = Counter[Hashable](), 0, 0, 0
    for threshold, alike in groupby(sorted(usable, key=lambda each: -each[0]), lambda each: each[0]):
        for _, call in alike:
            squares += 2 * sizes[call.run] + 1
            sizes[call.run] += 1
            kept, wrong = kept + 1, wrong + (not call.agrees)
        yield _Cut(threshold, kept, wrong, kept * kish_weight(kept, squares))


def _chance_of_so_few(wrong: float, trials: float, rate: float) -> float:
    """P(X ≤ wrong) for X ~ Binomial(trials, rate), and between whole counts the line that joins them."""
    trials, whole = math.floor(trials), math.floor(wrong)
    if wrong >= trials * rate:
        return 1.0

    def exactly(count: int) -> float:
        ways = math.lgamma(trials + 1) - math.lgamma(count + 1) - math.lgamma(trials - count + 1)
        return math.exp(ways + count * math.log(rate) + (trials - count) * math.log1p(-rate))

    return math.fsum(map(exactly, range(whole + 1))) + (wrong - whole) * exactly(whole + 1)
