"""`tracegym collect`."""

from typing import Any

import click

from tracegym.app.cli.options import benchmark_option, model_option, options_of
from tracegym.app.cli.output import json_option
from tracegym.app.cli.results import print_evaluation
from tracegym.pipeline.collect import CollectOptions, collect

resume_option = click.option(
    "--resume/--no-resume",
    default=None,
    help="Also go on with a finished run, or start afresh. Left out: only an interrupted run goes on.",
)


@click.command("collect")
@benchmark_option
@model_option
@click.option("--store", default="traces.db", metavar="PATH", help="Where the trajectories go.")
@options_of(CollectOptions)
@resume_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Run an agent on a benchmark's tasks, and store the scored runs."""
    print_evaluation(collect(**options), as_json)
