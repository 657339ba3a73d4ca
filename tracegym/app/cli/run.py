"""`tracegym run`."""

import click

from tracegym.app.cli.output import json_option, print_json
from tracegym.app.cli.results import print_stages, print_where_to_look
from tracegym.core.system.launcher import is_follower


@click.command("run")
@click.argument("recipe")
@click.option("--out", metavar="DIR", show_default="runs/NAME", help="Where the results go.")
@click.option("--seed", type=int, help="Replaces the recipe's.")
@json_option
def command(recipe: str, out: str | None, seed: int | None, as_json: bool) -> None:
    """Train and measure as a recipe says. It resumes by itself."""
    from tracegym.app.run import run

    report = run(recipe, out, seed)
    if is_follower():
        return
    if as_json:
        print_json(report.model_dump())
        print_where_to_look(report, err=True)
    else:
        print_stages(report, f"Tasks of the {report.stages[0].settings['split']} split")
