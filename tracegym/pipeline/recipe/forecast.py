"""What a swap would change: the calls that stay local, and what a call then costs and takes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tracegym.core.checkpoint import Calibration
from tracegym.core.episode import FanOut
from tracegym.core.specs import open_model
from tracegym.core.stored import RecordedCalls
from tracegym.core.trajectory import Reply, Route
from tracegym.evaluation.calibration import route_by
from tracegym.evaluation.pairs import AUDIT, audited_share
from tracegym.evaluation.prices import Prices
from tracegym.evaluation.results import TaskResult
from tracegym.evaluation.statistics import Rate
from tracegym.pipeline.episodes import Episodes
from tracegym.pipeline.recipe.report import Change
from tracegym.pipeline.recipe.settings import Calibrate

#: The small model is timed on this many calls.
_TIMED = 24


class _Call(NamedTuple):
    result: TaskResult
    reference: Reply
    route: Route
    #: The chance that it reaches the recorded model, as a fallback or an audit.
    paid: float


def forecast(
    test: Episodes,
    checkpoint: Path,
    results: Sequence[TaskResult],
    calibration: Calibration,
    settings: Calibrate,
) -> dict[str, Any]:
    """The fields of a `Swap` that follow from the checkpoint's results on all of the test calls."""
    benchmark = test.setup.benchmark
    assert isinstance(benchmark, RecordedCalls)
    calls = [*_calls(benchmark, results, calibration)]
    kept = [each.result for each in calls if each.route == "kept"]
    recorded = Counter(each.reference.model for each in calls).most_common(1)[0][0]
    price = Prices({recorded: settings.prices} if settings.prices else {})
    dollars = [(price(each.reference.model, each.reference.usage), each.paid) for each in calls]
    seconds = _change([(each.reference.seconds, each.route != "kept") for each in calls])
    if seconds and calibration.threshold is not None:  # otherwise no call waits for the small model
        seconds = Change(before=seconds.before, after=seconds.after + _seconds_for_a_call(test, checkpoint))
    local = [Fraction(each.route == "kept") for each in calls]
    return {
        "recorded_model": recorded,
        "local": Rate.of(local, [each.result.group for each in calls]),
        "agreement": Rate.of([Fraction(each.solved) for each in kept], [each.group for each in kept]),
        "fallbacks": dict(Counter(each.route for each in calls if each.route != "kept").most_common()),
        "dollars": None if any(each is None for each, _ in dollars) else _change(dollars),
        "seconds": seconds,
    }


def _calls(
    benchmark: RecordedCalls, results: Sequence[TaskResult], calibration: Calibration
) -> Iterator[_Call]:
    """Each run's are in order, since a doubt decides which later ones are audited."""
    by_task, doubted = {each.task: each for each in results}, set()
    for task in benchmark.calls("test"):
        if result := by_task.get(task.id):
            route = route_by(
                result.confidence, result.flaw or (None if result.turns else "failed"), calibration
            )
            paid = audited_share(AUDIT, task.recorded_in in doubted) if route == "kept" else 1
            yield _Call(result, benchmark.reference(task).reply, route, paid)
            if route == "unsure":
                doubted.add(task.recorded_in)


def _change(values: Sequence[tuple[float | None, float]]) -> Change | None:
    """Over the calls whose value is known. Each comes with the chance that it still has it afterwards."""
    known = [(value, chance) for value, chance in values if value is not None]
    if not known:
        return None
    return Change(before=fmean(value for value, _ in known), after=fmean(a * b for a, b in known))


def _seconds_for_a_call(test: Episodes, checkpoint: Path) -> float:
    """One call at a time and in a run's order, as an app makes them. The first only warms the model up."""
    runner = replace(test.setup.runner(open_model(checkpoint), sink=FanOut([])), concurrency=1, executor=None)
    runs = runner.run_all((task, 0) for task in test.tasks[: _TIMED + 1])
    return fmean([step.seconds or 0 for run in runs[1:] or runs for step in run.steps] or [0])
