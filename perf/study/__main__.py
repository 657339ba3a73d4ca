"""`python -m perf.study`."""

from pathlib import Path

import click

from perf.study.arms import Seed

ROOT = Path(__file__).parents[2]
PAGE = "docs/results.md"
_PATH = click.Path(path_type=Path)


@click.command(context_settings={"show_default": True})
@click.option("--recipe", type=_PATH, default=ROOT / "examples/minictf/recipe.yaml", show_default=False)
@click.option("--out", type=_PATH, default="runs/study", help="Holds the runs. They resume.")
@click.option("--page", type=_PATH, default=ROOT / PAGE, show_default=PAGE)
@click.option("--seeds", type=click.IntRange(1), default=3, help="For the recipe.")
@click.option(
    "--variant-seeds", type=click.IntRange(1), default=3, help="The first of those, for the variants."
)
def main(recipe: Path, out: Path, page: Path, seeds: int, variant_seeds: int) -> None:
    """Run the recipe and its variants, and write their section of the results."""
    runs = [Seed(recipe, out, seed) for seed in range(seeds)]
    for seed, each in enumerate(runs):
        each.run_recipe()
        if seed < variant_seeds:
            each.run_variants()
    from perf.study.page import write_page

    write_page(page, runs)


if __name__ == "__main__":
    main()
