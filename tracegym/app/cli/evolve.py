"""`tracegym evolve`."""

from typing import Any

import click

from tracegym.app.cli.options import benchmark_option, options_of
from tracegym.app.cli.output import json_option, print_json
from tracegym.core.errors import printable
from tracegym.pipeline.evolve import EvolveOptions, evolve


@click.command("evolve")
@click.option(
    "--model", required=True, metavar="ID", help="A checkpoint folder, or with --out any hf: model."
)
@benchmark_option
@click.option("--reviewer", required=True, metavar="SPEC", help="The model that writes prompts.")
@click.option("--out", metavar="DIR", help="Put the prompt in a copy of the model, and leave it as it is.")
@click.option("--store", metavar="PATH", help="Keep the episodes here.")
@options_of(EvolveOptions)
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Search for a better system prompt, and store it with the checkpoint."""
    checkpoint = evolve(**options)
    folder, data = options["out"] or options["model"], checkpoint.recipe[-1].data
    first, best = data["candidates"][0], max(data["candidates"], key=lambda each: each["validation"])
    if as_json:
        print_json({"checkpoint": folder, "system_prompt": checkpoint.system_prompt, **data})
    elif best is first:
        click.echo(f"None of {data['proposals']} proposals did better on validation, so the prompt stays.")
    else:
        click.echo(printable(f"The new prompt, now in {folder}:\n\n{best['prompt']}\n"))
        click.echo("It was picked on validation tasks, which flatter it. Measure it with `tracegym eval`.")
