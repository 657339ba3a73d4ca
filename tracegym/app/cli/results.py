"""Prints solve rates."""

from collections import defaultdict
from collections.abc import Sequence

import click

from tracegym.app.cli.output import print_json, print_table, printable
from tracegym.core.comparison import Comparison
from tracegym.core.confusion import Commonest
from tracegym.core.errors import TracegymError
from tracegym.core.evaluation import Evaluation
from tracegym.core.statistics import wilson

RATE_COLUMNS = ("solved", "rate", "95% interval")


def rate_cells(solved: int, tasks: int) -> Sequence[str]:
    low, high = wilson(solved, tasks)
    return f"{solved}/{tasks}", f"{solved / tasks:.1%}" if tasks else "-", f"{low:.1%} to {high:.1%}"


def paired_sentence(test: Comparison | Commonest) -> str:
    low, high = (f"{100 * each:+.1f}" for each in test.ci95)
    return (
        f"{100 * test.difference:+.1f} points (95% interval {low} to {high}); "
        f"gained {test.gained} tasks and lost {test.lost} (exact paired p = {test.p_value:.2g})."
    )


def print_evaluation(evaluation: Evaluation, as_json: bool) -> None:
    """A run in which nothing could be scored has failed."""
    causes = [result.error for result in evaluation.results if result.status == "infra_error"]
    faults = [result.error for result in evaluation.results if result.status == "done" and result.error]
    if as_json:
        print_json(evaluation.model_dump())
    elif evaluation.tasks:
        families = defaultdict(list)
        for result in evaluation.results:
            if result.family and result.outcome is not None:
                families[result.family].append(result.solved)
        rows = [(name, *rate_cells(sum(solved), len(solved))) for name, solved in families.items()]
        print_table(
            ("tasks", *RATE_COLUMNS), [*rows, ("all", *rate_cells(evaluation.solved, evaluation.tasks))]
        )
        for status in ("truncated", "agent_error", "paused"):
            if errors := [result.error for result in evaluation.results if result.status == status]:
                click.echo(printable(f"{len(errors)} {status}, counted as unsolved. The first: {errors[0]}"))
        if faults:
            click.echo(printable(f"{len(faults)} verifier errors. The first: {faults[0]}"))
        if causes:
            click.echo(printable(f"{len(causes)} infra_error, in no rate. The first: {causes[0]}"))
        _print_calls(evaluation.unrecorded_by_tool, "had no recorded result, and got an error")
        _print_calls(evaluation.blocked_by_tool, "were blocked (see --live-tools)")
        _print_confusion(evaluation)
    if not evaluation.tasks:
        raise TracegymError(f"No episode could be scored. The first cause: {causes[0]}")
    if len(faults) == evaluation.statuses.get("done"):
        raise TracegymError(f"No answer could be verified. {faults[0]}")


def _print_calls(by_tool: dict[str, int], what: str) -> None:
    if by_tool:
        tools = ", ".join(f"{' '.join(name.split())} {count}" for name, count in by_tool.items())
        click.echo(printable(f"{sum(by_tool.values())} tool calls {what}: {tools}."))


def _print_confusion(evaluation: Evaluation) -> None:
    table, recall, commonest = evaluation.confusion, evaluation.recall, evaluation.commonest
    if table and recall and commonest:
        click.echo()
        print_table(
            ("label \\ answer", *table[commonest.answer], "recall"),
            ((label, *row.values(), f"{recall[label]:.1%}") for label, row in table.items()),
        )
        always = f"Always answering {commonest.answer!r} solves {commonest.solved}/{evaluation.tasks}"
        click.echo(printable(f"\n{always} ({commonest.rate:.1%})."))
        click.echo(f"The model against that: {paired_sentence(commonest)}")
