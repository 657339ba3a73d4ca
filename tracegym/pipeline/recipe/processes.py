"""Checks a recipe's `gpus` and `parallel` against this machine and its launcher, before any work."""

from collections.abc import Callable

from tracegym.core.errors import InputError
from tracegym.core.settings import TrainSettings
from tracegym.core.system.launcher import launched
from tracegym.pipeline.recipe.settings import Recipe
from tracegym.pipeline.training import check_processes


def check_trainers(recipe: Recipe, is_finished: Callable[[str], bool]) -> None:
    for name, section in recipe.trainings.items():
        if not is_finished(name):
            try:
                settings = recipe.narrowed(section, TrainSettings)
                check_processes(settings, getattr(section, "trainer", name))
                if settings.gpus > 1 and not launched():
                    from tracegym.trainers.parallel.starting import check_gpus

                    check_gpus(settings.gpus)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
