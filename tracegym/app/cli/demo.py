"""`tracegym demo`."""

from pathlib import Path

import click

from tracegym.app.cli.output import json_option, print_json
from tracegym.app.cli.results import print_stages, print_where_to_look
from tracegym.pipeline.recipe.report import Report


@click.command("demo")
@click.option("--out", metavar="DIR", show_default="runs/demo", help="Where the results go.")
@click.option("--seed", type=int, default=0, help="Seeds the puzzles and the training.")
@json_option
def command(out: str | None, seed: int, as_json: bool) -> None:
    """Watch a small model learn security puzzles, with no GPU or key."""
    from tracegym.app.run import demo

    report = demo(out, seed)
    if as_json:
        print_json(report.model_dump())
        print_where_to_look(report, err=True)
    else:
        print_report(report)


def print_report(report: Report) -> None:
    _print_transcripts(report)
    print_stages(report, "Held-out puzzles, decoded greedily")


def _print_transcripts(report: Report) -> None:
    from tracegym.app.transcript import transcript
    from tracegym.recorders.sqlite.store import Store

    first, last = report.stages[0], report.stages[-1]
    task = next(iter(last.gained), first.results[0].task)
    click.echo("\nThe first puzzle that GRPO gained." if last.gained else "\nThe first puzzle.")
    with Store(Path(report.folder) / "traces.db", create=False) as store:
        for title, stage in (("Before training", first), ("After training", last)):
            result = next(each for each in stage.results if each.task == task)
            click.echo(f"\n{title}:\n{transcript(store.get(result.trajectory))}")
