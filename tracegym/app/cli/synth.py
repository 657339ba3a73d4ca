"""`tracegym synth`."""

from typing import Any

import click

from tracegym.app.cli.collect import resume_option
from tracegym.app.cli.options import model_option, options_of
from tracegym.app.cli.output import json_option
from tracegym.app.cli.results import print_evaluation
from tracegym.core.errors import TracegymError
from tracegym.pipeline.synth import NOT_FOR_SYNTH, SynthOptions, synth


@click.command("synth")
@click.argument("manifest")
@model_option
@click.option("--store", default="traces.db", metavar="PATH", help="Where the verified traces go.")
@options_of(SynthOptions, but=NOT_FOR_SYNTH)
@resume_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Make verified traces in a made-up world.

    MANIFEST is a YAML file, or a shipped world: help-desk, night-shift or seed-vault.
    """
    print_evaluation(evaluation := synth(**options), as_json)
    if not evaluation.solved:
        raise TracegymError(
            "The teacher solved no task, so nothing was stored. To see why, run `tracegym collect "
            f"--benchmark {evaluation.settings['benchmark']}`, and read a run with `tracegym traces show`."
        )
