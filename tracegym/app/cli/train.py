"""`tracegym train`."""

from typing import Any

import click

from tracegym.app.cli.options import benchmark_option, options_of
from tracegym.app.cli.output import json_option, print_json, print_load_line
from tracegym.core.checkpoint import Checkpoint
from tracegym.core.system.launcher import is_follower
from tracegym.core.system.progress import note
from tracegym.pipeline.dagger import DAggerOptions, train_dagger
from tracegym.pipeline.grpo import GRPOOptions, train_grpo
from tracegym.pipeline.sft import SFTOptions, data_report, train_sft
from tracegym.pipeline.tracking import TRACKERS

_model_option = click.option("--model", required=True, metavar="ID", help="A Hugging Face id or folder.")
_resume_option = click.option("--resume", is_flag=True, help="Go on with a run that was cut short in --out.")
_log_option = click.option(
    "--log", multiple=True, type=click.Choice(TRACKERS), help="Also send metrics here."
)


@click.group("train")
def command() -> None:
    """Train a model, and write a checkpoint that any framework loads."""


@command.command()
@_model_option
@click.option("--store", default="traces.db", metavar="PATH", help="The trajectories to learn from.")
@click.option("--out", metavar="DIR", help="The checkpoint folder to write.  [required, unless --dry-run]")
@click.option("--dry-run", is_flag=True, help="Print the data report, and train nothing.")
@_resume_option
@_log_option
@options_of(SFTOptions)
@json_option
def sft(as_json: bool, dry_run: bool, out: str | None, resume: bool, log: list[str], **options: Any) -> None:
    """Imitate stored trajectories."""
    if dry_run and as_json:
        print_json(data_report(**options).model_dump())
    elif dry_run:
        click.echo(data_report(**options).text())
    elif out is None:
        raise click.UsageError("Missing option '--out'. Only --dry-run needs none.")
    else:
        _report(train_sft(out=out, resume=resume, log=log, **options), out, as_json)


@command.command()
@_model_option
@click.option("--teacher", default="expert", metavar="SPEC", help="Any model, or the benchmark's expert.")
@benchmark_option
@click.option("--out", required=True, metavar="DIR", help="The checkpoint folder to write.")
@click.option("--store", metavar="PATH", help="Keep the episodes and their corrections here.")
@click.option("--resume/--no-resume", default=True, help="Go on with a run that was cut short in --out.")
@_log_option
@options_of(DAggerOptions)
@json_option
def dagger(as_json: bool, **options: Any) -> None:
    """Learn from a teacher's corrections of the model's own episodes."""
    checkpoint = train_dagger(**options)
    if checkpoint.recipe[-1].data.get("unfinished"):
        note("Training stopped at its spending cap. With a higher --max-cost, the same command goes on.")
    _report(checkpoint, options["out"], as_json)


def _weights(
    context: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> dict[str, float | None]:
    weights: dict[str, float | None] = {}
    for each in given:
        name, equals, weight = each.rpartition("=")
        weights[name if equals else each] = click.FLOAT(weight, parameter, context) if equals else None
    return weights


@command.command()
@_model_option
@benchmark_option
@click.option("--out", required=True, metavar="DIR", help="The checkpoint folder to write.")
@click.option("--store", metavar="PATH", help="Keep the rollouts here.")
@click.option(
    "--reward",
    "rewards",
    multiple=True,
    default=list(GRPOOptions().rewards),
    metavar="NAME[=WEIGHT]",
    callback=_weights,
    help="A reward plugin, composite, or file.py:function. May be repeated.",
)
@_resume_option
@_log_option
@options_of(GRPOOptions, but={"rewards"})
@json_option
def grpo(as_json: bool, **options: Any) -> None:
    """Learn from a benchmark's rewards, with the agent in the loop."""
    _report(train_grpo(**options), options["out"], as_json)


def _report(checkpoint: Checkpoint, folder: str, as_json: bool) -> None:
    if is_follower():
        return
    if as_json:
        print_json({"checkpoint": folder, **checkpoint.model_dump()})
    else:
        print_load_line(folder)
