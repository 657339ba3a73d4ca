"""`python -m perf.outside`."""

from pathlib import Path

import click

from perf.outside import methods
from perf.outside.babyai import Seed, write_sheets
from perf.outside.cve import Cve
from perf.outside.fallback import CveFallback

ROOT = Path(__file__).parents[2]
_PATH = click.Path(path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--only", multiple=True, help="Make only this run, such as seed-0, grpo or cve. May be repeated."
)
@click.option("--out", type=_PATH, default="runs", help="Holds the runs. They resume.")
@click.option("--page", type=_PATH, default=ROOT / "docs/results.md", show_default="docs/results.md")
@click.option("--recipe", type=_PATH, default=ROOT / "examples/babyai/recipe.yaml", show_default=False)
@click.option("--budget", type=click.IntRange(1), default=250_000, help="Token passes for each method.")
@click.option("--tasks", type=click.IntRange(1), default=100, help="Validation tasks for each method.")
def main(
    data: Path, only: tuple[str, ...], out: Path, page: Path, recipe: Path, budget: int, tasks: int
) -> None:
    """Make the runs that are not finished, and write the results. DATA is the folder with the checkouts."""
    seeds = [Seed(recipe, data, out / "babyai", seed) for seed in range(3)]
    arms = [methods.Arm(recipe, out / "babyai", name, budget, tasks) for name in methods.NAMES]
    cve = Cve(data, out)
    fallback = CveFallback(cve)
    runs = {each.name: each for each in (*seeds, *arms, cve, fallback)}
    for name in set(only) - runs.keys():
        raise click.BadParameter(f"There is no run {name}. Choose from {', '.join(runs)}.")
    sheets = write_sheets(data, out / "babyai/published")
    for name in only or runs:
        if not runs[name].is_finished:
            runs[name].run()
    from perf.outside.page import write_page

    kinds = seeds, arms, [cve], [fallback]
    write_page(out / "results.md", sheets, *([run for run in kind if run.is_finished] for kind in kinds))
    write_page(page, sheets, *(kind if all(run.is_finished for run in kind) else [] for kind in kinds))
    click.echo(f"The results are in {out / 'results.md'}, and those that are whole in {page}.")


if __name__ == "__main__":
    main()
