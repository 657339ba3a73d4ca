"""Tables of results, in Markdown."""

from collections.abc import Iterable, Sequence

from tracegym.evaluation.comparison import Comparison
from tracegym.evaluation.statistics import wilson


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (columns, *rows)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def rate(solved: float, tasks: int) -> str:
    low, high = wilson(round(solved), tasks)
    return f"{solved:g}/{tasks}, {solved / tasks:.1%} ({100 * low:.0f} to {100 * high:.0f})"


def change(test: Comparison) -> str:
    low, high = (f"{100 * each:+.1f}" for each in test.ci95)
    return f"{100 * test.difference:+.1f} ({low} to {high}), p = {test.p_value:.2g}"
