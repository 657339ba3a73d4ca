"""Prints solve rates, and a run's report."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import click

from tracegym.app.cli.output import print_json, print_load_line, print_table
from tracegym.app.report import FILE
from tracegym.core.errors import TracegymError, printable
from tracegym.evaluation.caveats import Outcomes
from tracegym.evaluation.comparison import Comparison
from tracegym.evaluation.confusion import Commonest
from tracegym.evaluation.results import Evaluation
from tracegym.evaluation.statistics import Rate, wilson
from tracegym.pipeline.recipe.report import Report, StageResult, view_command
from tracegym.rollouts.spending import CAP_REACHED

RATE_COLUMNS = ("solved", "rate", "95% interval")
_MOST_NAMED = 5


def rate_cells(solved: float, tasks: int, ci95: tuple[float, float] | None = None) -> Sequence[str]:
    """With several attempts, give the interval: the counts do not tell it."""
    low, high = ci95 or wilson(solved, tasks)
    return (
        f"{round(solved, 1)}/{tasks}",
        f"{solved / tasks:.1%}" if tasks else "-",
        f"{low:.1%} to {high:.1%}",
    )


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
        _print_rates(evaluation)
        for status in ("truncated", "agent_error", "paused"):
            if errors := [result.error for result in evaluation.results if result.status == status]:
                click.echo(printable(f"{len(errors)} {status}, counted as unsolved. The first: {errors[0]}"))
        if faults:
            click.echo(printable(f"{len(faults)} verifier errors. The first: {faults[0]}"))
        if causes:
            click.echo(printable(f"{len(causes)} infra_error, in no rate. The first: {causes[0]}"))
        for caveat in Outcomes.of(evaluation).caveats():
            click.echo(printable(caveat.text))
        _print_confusion(evaluation)
    if not as_json:
        _print_circumstances(evaluation)
    if not evaluation.tasks:
        cause = causes[0] if causes else f"{CAP_REACHED} Give a higher --max-cost."
        raise TracegymError(f"No episode could be scored. The first cause: {cause}")
    if len(faults) == evaluation.statuses.get("done"):
        raise TracegymError(f"No answer could be verified. {faults[0]}")


def _print_rates(evaluation: Evaluation) -> None:
    tiers = evaluation.by_tier if len(evaluation.by_tier) > 1 else {}
    rows: list[tuple[str, Rate | Evaluation]] = [*evaluation.by_family.items()]
    rows += [*((f"tier {tier}", rate) for tier, rate in tiers.items()), ("all", evaluation)]
    if (k := evaluation.attempts) > 1:
        rows.append((f"any of {k} (pass@{k})", evaluation.pass_at_k[str(k)]))
        rows.append((f"all of {k} (pass^{k})", evaluation.pass_all_k[str(k)]))
    cells = ((name, *rate_cells(rate.solved, rate.tasks, rate.ci95)) for name, rate in rows)
    print_table(("tasks", *RATE_COLUMNS), cells)
    if k > 1:
        click.echo(f"Each task had {k} attempts, and counts by the share of them that solved it.")
    if (turns := evaluation.turns_to_solve) and (tokens := evaluation.tokens_to_solve):
        click.echo(f"A solve took {turns.median:g} turns and {tokens.median:,.0f} tokens (medians).")


def _print_circumstances(evaluation: Evaluation) -> None:
    by_reason = defaultdict(list)
    for each in evaluation.unavailable:
        by_reason[" ".join(each.reason.split())].append(" ".join(each.task.split()))
    for reason, ids in by_reason.items():
        more = f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else ""
        click.echo(printable(f"Cannot run here, in no rate: {', '.join(ids[:_MOST_NAMED])}{more}. {reason}"))
    if evaluation.provenance and evaluation.provenance.system_prompt_from == "checkpoint":
        click.echo("The system prompt was the checkpoint's evolved one (see --no-evolved-prompt).")
    if evaluation.stored is not None:
        click.echo(f"Stored {evaluation.stored} solves, and left out {evaluation.duplicates} duplicates.")
    if evaluation.cost is not None:
        click.echo(f"Cost: ${evaluation.cost:,.{2 if evaluation.cost >= 0.1 else 4}f}.")
    if evaluation.unfinished:
        click.echo(
            f"{CAP_REACHED} {evaluation.unfinished} episodes are left, in no rate. "
            "Run it again with a higher --max-cost to go on."
        )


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


def print_stages(report: Report, title: str) -> None:
    folder, tiers = Path(report.folder), list(report.stages[0].by_tier)
    click.echo(f"\n{title}:")
    print_table(
        ("model", "solved", "rate", "95% interval", *(f"tier {tier}" for tier in tiers)),
        (_row(stage, tiers) for stage in report.stages),
    )
    click.echo()
    for before, stage in pairwise(report.stages):
        change = f"gained {len(stage.gained)} tasks and lost {len(stage.lost)}"
        click.echo(f"Against {before.name}, {stage.name} {change} (paired p = {stage.p_value:.2g}).")
    if lost := sum(stage.infra_errors for stage in report.stages):
        click.echo(f"{lost} episodes ended in an infra_error, and are in no rate.")
    if absent := report.stages[0].unavailable:
        click.echo(printable(f"{len(absent)} tasks cannot run here. The first: {absent[0].reason}"))
    if reviewer := report.stages[0].settings.get("reviewer"):
        click.echo(printable(f"In every episode, {reviewer} revised the prompt between steps."))
    if (overlap := report.stages[-1].overlap) and overlap.tasks:
        click.echo(f"Warning: {len(overlap.tasks)} of these tasks were also trained on.")
    for warning in report.warnings:
        click.echo(printable(f"Warning: {warning}"))
    click.echo(printable(report.teacher))
    took = f"\nIt took {report.seconds / 60:.1f} minutes."
    click.echo(printable(f"{took} Each task's result is in {folder / 'report.json'}."))
    print_where_to_look(report)
    print_load_line(str(folder / "checkpoint"))


def print_where_to_look(report: Report, *, err: bool = False) -> None:
    if (page := Path(report.folder, FILE)).exists():
        click.echo(printable(f"The report, to open in a browser or send to a colleague: {page}"), err=err)
    click.echo(printable(f"To look inside the run:\n  {view_command(Path(report.folder))}"), err=err)


def _row(stage: StageResult, tiers: list[str]) -> list[str]:
    (low, high), rates = stage.ci95, [stage.by_tier.get(tier) for tier in tiers]
    cells = [
        stage.name,
        f"{stage.solved:g}/{stage.tasks}",
        f"{stage.rate or 0:.1%}",
        f"{low:.1%} to {high:.1%}",
    ]
    return cells + [f"{each.solved:g}/{each.tasks}" if each else "-" for each in rates]
