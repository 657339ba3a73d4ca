"""Prints solve rates."""

from collections import defaultdict
from collections.abc import Sequence

import click

from tracegym.app.cli.output import print_json, print_table, printable
from tracegym.core.errors import TracegymError
from tracegym.core.evaluation import Evaluation
from tracegym.core.statistics import wilson

RATE_COLUMNS = ("solved", "rate", "95% interval")


def rate_cells(solved: int, tasks: int) -> Sequence[str]:
    low, high = wilson(solved, tasks)
    return f"{solved}/{tasks}", f"{solved / tasks:.1%}" if tasks else "-", f"{low:.1%} to {high:.1%}"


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
        for status in ("truncated", "agent_error"):
            if errors := [result.error for result in evaluation.results if result.status == status]:
                click.echo(printable(f"{len(errors)} {status}, counted as unsolved. The first: {errors[0]}"))
        if faults:
            click.echo(printable(f"{len(faults)} verifier errors. The first: {faults[0]}"))
        if causes:
            click.echo(printable(f"{len(causes)} infra_error, in no rate. The first: {causes[0]}"))
    if not evaluation.tasks:
        raise TracegymError(f"No episode could be scored. The first cause: {causes[0]}")
    if len(faults) == evaluation.statuses.get("done"):
        raise TracegymError(f"No answer could be verified. {faults[0]}")
