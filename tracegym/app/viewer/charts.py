"""A training's charts, as the numbers and words that the viewer and the report both draw."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from tracegym.app.viewer.groups import TrainingRun
from tracegym.evaluation.statistics import share_interval

#: The metric, its title, what it means, and whether it is a share.
_CURVES = (
    ("agreement", "Agreement", "Steps at which the model replied as its teacher did.", True),
    ("entropy", "Entropy", "How varied the attempts are. Near zero, the model has stopped exploring.", False),
    ("turns", "Episode length", "Model calls in an attempt, on average.", False),
    ("mixed_groups", "Mixed groups", "Tasks whose attempts got different rewards. Only these teach.", True),
    (
        "truncated",
        "Cut short",
        "Attempts that met a limit before they answered. They count as failures.",
        True,
    ),
)


def charts_of(run: TrainingRun) -> list[dict[str, Any]]:
    """Without those that have no point yet."""
    return [chart for chart in _charts(run) if chart["series"]]


def _charts(run: TrainingRun) -> Iterator[dict[str, Any]]:
    history = run.training.history

    def chart(title: str, note: str, share: bool, **names: str) -> dict[str, Any]:
        series = []
        for metric, name in names.items():
            if steps := [step for step, each in history.items() if math.isfinite(each.get(metric, math.nan))]:
                series.append({"name": name, "x": steps, "y": [history[step][metric] for step in steps]})
        return {"title": title, "note": note, "share": share, "series": series}

    if not any("solve_rate" in each for each in history.values()):
        note = "How far the model's replies are from the examples that it imitates. Lower is closer."
        yield chart("Loss", note, False, loss="loss")
        yield chart("Gradient norm", "How hard each batch pulls on the weights.", False, grad_norm="gradient")
        return
    note = "Of each step's practice tasks, which may get harder. The band is a 95% interval."
    solved = chart("Solve rate", note, True, solve_rate="practice", validation_rate="validation")
    for series in solved["series"]:
        if series["name"] == "practice":
            series["interval"] = [_interval(run, step) for step in series["x"]]
        else:
            series["apart"] = True
    yield solved
    parts = {name: name.removeprefix("reward/") for each in history.values() for name in each}
    parts = {name: short for name, short in parts.items() if name != short}
    note = "The total that training tries to raise, and its components before weighting. Equal ones overlap."
    yield chart("Reward", note, False, reward="total", **parts)
    for metric, title, note, share in _CURVES:
        yield chart(title, note, share, **{metric: title.lower()})


def _interval(run: TrainingRun, step: int) -> tuple[float, float] | None:
    """With the task as the unit, as in an evaluation. None where the store lacks the rollouts."""
    groups = [
        [each.outcome for each in group if each.outcome is not None] for group in run.groups.get(step, [])
    ]
    shares = [Fraction(sum(outcome >= 1 for outcome in group), len(group)) for group in groups if group]
    return share_interval(shares) if shares else None
