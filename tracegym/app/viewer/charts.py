"""A training's curves, each with what it means and the numbers behind it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from tracegym.app.curves import Line, Point, curve_svg
from tracegym.app.viewer.groups import TrainingRun
from tracegym.evaluation.statistics import share_interval

#: The metric, its title, what it means, and whether it is a share.
_CURVES = (
    ("agreement", "Agreement", "Steps at which the model replied as its teacher did.", True),
    (
        "entropy",
        "Entropy",
        "How varied the attempts are. It falls as the model grows sure, as it should when tasks get solved.",
        False,
    ),
    ("turns", "Episode length", "Model calls in an attempt, on average.", False),
    ("mixed_groups", "Mixed groups", "Tasks whose attempts got different rewards. Only these teach.", True),
    (
        "truncated",
        "Cut short",
        "Attempts that met a limit before they answered. They count as failures.",
        True,
    ),
)


def chart(
    title: str, note: str, lines: Sequence[Line], *, share: bool, weeks: Mapping[float, str] | None = None
) -> dict[str, Any]:
    """By step, unless `weeks` names the places."""
    x_name = "week" if weeks else "step"
    series = [
        {"name": line.name, "points": [each[:3] for each in line.points]} for line in lines if line.points
    ]
    svg = curve_svg(title, lines, share=share, x_name=x_name, x_labels=weeks)
    places = [*(weeks or {}).items()]
    return {
        "title": title,
        "note": note,
        "share": share,
        "by": x_name,
        "places": places,
        "series": series,
        "svg": svg,
    }


def charts_of(run: TrainingRun) -> Iterator[dict[str, Any]]:
    """Without those that have no point yet."""
    return (each for each in _charts(run) if each["svg"])


def _charts(run: TrainingRun) -> Iterator[dict[str, Any]]:
    history = run.training.history

    def line(metric: str, name: str, *, apart: bool = False) -> Line:
        points = [
            Point(
                step,
                metrics[metric],
                _interval(run, step) if metric == "solve_rate" else None,
                f"/groups?run={run.key}&step={step}" if step in run.groups else None,
            )
            for step, metrics in history.items()
            if math.isfinite(metrics.get(metric, math.nan))
        ]
        return Line(name, points, apart)

    if not any("solve_rate" in each for each in history.values()):
        note = "How far the model's replies are from the examples that it imitates. Lower is closer."
        yield chart("Loss", note, [line("loss", "loss")], share=False)
        note = "How hard each batch pulls on the weights."
        yield chart("Gradient norm", note, [line("grad_norm", "gradient")], share=False)
        return
    note = "Of each step's practice tasks, which may get harder. The band is a 95% interval."
    lines = [line("solve_rate", "practice"), line("validation_rate", "validation", apart=True)]
    yield chart("Agreement with the recording" if run.agreement else "Solve rate", note, lines, share=True)
    parts = {name: None for each in history.values() for name in each if name.startswith("reward/")}
    note = "The total that training tries to raise, and its components before weighting. Equal ones overlap."
    lines = [line("reward", "total"), *(line(name, name.removeprefix("reward/")) for name in parts)]
    yield chart("Reward", note, lines, share=False)
    for metric, title, note, share in _CURVES:
        yield chart(title, note, [line(metric, title.lower())], share=share)


def _interval(run: TrainingRun, step: int) -> tuple[float, float] | None:
    """With the task as the unit, as in an evaluation. None where the store lacks the step's groups."""
    shares = []
    for group in run.groups.get(step, []):
        counted = (each.outcome for each in group.members if group.pieced or each.reward is not None)
        if outcomes := [each for each in counted if each is not None]:
            shares.append(Fraction(sum(each >= 1 for each in outcomes), len(outcomes)))
    return share_interval(shares) if shares else None
