"""`run` and `demo`: a recipe goes through the pipeline, and its report is written."""

import os
from itertools import count
from pathlib import Path

from tracegym.app.report import write_html
from tracegym.core.readers.documents import Document
from tracegym.core.system.progress import note
from tracegym.pipeline.recipe.folder import can_go_on
from tracegym.pipeline.recipe.report import Report
from tracegym.pipeline.recipe.run import run_recipe
from tracegym.pipeline.recipe.settings import DEMO, Recipe, RecipeSpec, read_recipe
from tracegym.pipeline.training import on_first_rank


@on_first_rank
def run(recipe: RecipeSpec, out: str | os.PathLike[str] | None = None, seed: int | None = None) -> Report:
    """Run a recipe, or go on with the run in `out`. That is runs/NAME for NAME.yaml, if it is left out."""
    name = "recipe"
    if isinstance(recipe, str | os.PathLike):
        path = Path(recipe).expanduser().resolve()
        name = path.parent.name if path.stem == "recipe" and path.parent.name else path.stem
    usual = Path("runs", name if seed is None else f"{name}-seed-{seed}")
    recipe, document = read_recipe(recipe)
    return _run(_seeded(recipe, seed), document, usual if out is None else out, "tracegym run recipe.yaml")


@on_first_rank
def demo(out: str | os.PathLike[str] | None = None, seed: int = 0) -> Report:
    """Run the shipped recipe, in which a small pretrained model learns `minictf`.

    Without `out` it takes the first of runs/demo, runs/demo-2, ... that is free, or has this run unfinished.
    """
    recipe, document = read_recipe(DEMO)
    recipe = _seeded(recipe, seed)
    if out is None:
        names = (Path("runs/demo" if number == 1 else f"runs/demo-{number}") for number in count(1))
        out = next(each for each in names if not each.exists() or can_go_on(each, recipe))
    note(f"Training {recipe.model} on made-up security puzzles, through a {recipe.agent} agent.")
    return _run(recipe, document, out, "tracegym demo")


def _seeded(recipe: Recipe, seed: int | None) -> Recipe:
    if seed is None:
        return recipe
    return recipe.model_copy(update={"seed": Recipe(model="", benchmark="", seed=seed).seed})


def _run(recipe: Recipe, document: Document | None, out: str | os.PathLike[str], command: str) -> Report:
    report = run_recipe(recipe, document, Path(out).expanduser())
    given = {"model": recipe.model, "benchmark": recipe.benchmark} | recipe.model_dump(exclude_unset=True)
    write_html(report, given, f"{command} --seed {recipe.seed}", recipe.benchmark)
    return report
