"""`tracegym demo`."""

from itertools import pairwise
from pathlib import Path

import click

from tracegym.app.cli.output import json_option, print_json, print_load_line, print_table, printable
from tracegym.app.cli.results import RATE_COLUMNS, rate_cells
from tracegym.app.report import Report, StageResult


@click.command("demo")
@click.option("--out", metavar="DIR", show_default="runs/demo", help="Where the results go.")
@click.option("--seed", type=int, default=0, help="Seeds the puzzles and the training.")
@json_option
def command(out: str | None, seed: int, as_json: bool) -> None:
    """Watch a small model learn security puzzles, with no GPU or key."""
    from tracegym.app.demo import demo

    report = demo(out, seed)
    if as_json:
        print_json(report.model_dump())
    else:
        print_report(report)


def print_report(report: Report) -> None:
    folder = Path(report.folder)
    _print_transcripts(report)
    tiers = sorted({each.difficulty for each in report.stages[0].results if each.difficulty})
    click.echo("\nHeld-out puzzles, decoded greedily:")
    print_table(
        ("model", *RATE_COLUMNS, *(f"tier {tier}" for tier in tiers)),
        (
            (stage.name, *rate_cells(stage.solved, stage.tasks), *(_in_tier(stage, tier) for tier in tiers))
            for stage in report.stages
        ),
    )
    click.echo()
    for before, stage in pairwise(report.stages):
        change = f"gained {len(stage.gained)} tasks and lost {len(stage.lost)}"
        click.echo(f"Against {before.name}, {stage.name} {change} (paired p = {stage.p_value:.2g}).")
    if lost := sum(stage.infra_errors for stage in report.stages):
        click.echo(f"{lost} episodes ended in an infra_error, and are in no rate.")
    click.echo(report.teacher)
    minutes = report.seconds / 60
    click.echo(
        printable(f"\nIt took {minutes:.1f} minutes. Each task's result is in {folder / 'report.json'}.")
    )
    print_load_line(str(folder / "checkpoint"))


def _in_tier(stage: StageResult, tier: int) -> str:
    solved = [each.solved for each in stage.results if each.difficulty == tier and each.outcome is not None]
    return f"{sum(solved)}/{len(solved)}"


def _print_transcripts(report: Report) -> None:
    from tracegym.app.transcript import transcript
    from tracegym.recorders.store import Store

    first, last = report.stages[0], report.stages[-1]
    task = next(iter(last.gained), first.results[0].task)
    click.echo("\nThe first puzzle that GRPO gained." if last.gained else "\nThe first puzzle.")
    with Store(Path(report.folder) / "traces.db", create=False) as store:
        for title, stage in (("Before training", first), ("After training", last)):
            result = next(each for each in stage.results if each.task == task)
            click.echo(f"\n{title}:\n{transcript(store.get(result.trajectory))}")
