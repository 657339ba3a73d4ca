"""`tracegym eval`."""

from typing import Any

import click

from tracegym.app.cli.collect import resume_option
from tracegym.app.cli.options import benchmark_option, model_option, options_of
from tracegym.app.cli.output import json_option
from tracegym.app.cli.results import print_evaluation
from tracegym.pipeline.evaluate import EvalOptions, evaluate


@click.command("eval")
@benchmark_option
@model_option
@click.option("--store", metavar="PATH", help="Keep the trajectories here.")
@click.option("--out", metavar="FILE", help="Write the result here, as JSON.")
@options_of(EvalOptions)
@resume_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Measure a solve rate on held-out tasks, with its interval."""
    print_evaluation(evaluate(**options), as_json)
