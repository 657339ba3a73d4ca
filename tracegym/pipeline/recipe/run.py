"""`run`: one file takes a model through SFT, corrections, GRPO and prompt evolution, and measures each."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracegym.app.report import write_html
from tracegym.core.system.progress import note
from tracegym.pipeline.recipe.checking import check
from tracegym.pipeline.recipe.folder import finished_in, open_folder
from tracegym.pipeline.recipe.material import Material
from tracegym.pipeline.recipe.report import Report, view_command
from tracegym.pipeline.recipe.settings import Recipe, read_recipe
from tracegym.pipeline.recipe.stages import Stages
from tracegym.pipeline.training import on_first_rank


@on_first_rank
def run(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe,
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
) -> Report:
    """Run a recipe, or go on with the run in `out`. That is runs/NAME for NAME.yaml, if it is left out."""
    document, name = None, "recipe"
    if isinstance(recipe, str | os.PathLike):
        path = Path(recipe).expanduser().resolve()
        name = path.parent.name if path.stem == "recipe" and path.parent.name else path.stem
        recipe, document = read_recipe(recipe)
    elif not isinstance(recipe, Recipe):
        recipe = Recipe(**recipe)
    if seed is not None:
        recipe = recipe.model_copy(update={"seed": Recipe(model="", benchmark="", seed=seed).seed})
        name += f"-seed-{seed}"
    path = Path("runs", name) if out is None else Path(out).expanduser()
    material = Material(recipe, check(recipe, document, finished_in(path)))
    with open_folder(path, recipe, material.benchmark.max_turns) as folder:
        note(f"To watch it in a browser: {view_command(path)}")
        report = Stages(recipe, folder, material).run(_teacher(recipe))
        command = f"tracegym run recipe.yaml --seed {recipe.seed}"
        given = {"model": recipe.model, "benchmark": recipe.benchmark} | recipe.model_dump(exclude_unset=True)
        write_html(report, given, command, recipe.benchmark)
    return report


def _teacher(recipe: Recipe) -> str:
    said = []
    if store := recipe.own_traces:
        said.append(f"SFT learnt from the traces in {store}.")
    elif recipe.sft:
        said.append(f"The teacher is {_who(recipe.collect.model)}.")
        if tiers := recipe.options(recipe.collect)["difficulty"]:
            said.append(f"It gave traces for tier {' and '.join(map(str, tiers))} only.")
    if recipe.dagger:
        said.append(f"The corrections came from {_who(recipe.options(recipe.dagger)['teacher'])}.")
    return " ".join(said) or "There was no teacher."


def _who(teacher: str) -> str:
    return "a script, not a model" if teacher == "expert" else teacher
