"""Trains and evaluates the recipe and its variants. What is finished is read back, and the rest resumes."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import tracegym
from perf.machine import processor
from tracegym.evaluation.results import Evaluation
from tracegym.pipeline.planning.devices import this_machine
from tracegym.pipeline.recipe.settings import read_recipe

#: What each variant changes in the recipe's `grpo` section.
GRPO_VARIANTS = {"binary": {"rewards": {"binary": 1}}, "no_curriculum": {"curriculum": "none"}}


@dataclass(frozen=True)
class Arm:
    evaluation: Evaluation
    #: Of the last stage's training. Collecting and the test are not in it; GRPO's validation is.
    seconds: float
    checkpoint: tracegym.Checkpoint | None


class Seed:
    def __init__(self, recipe: Path, out: Path, seed: int) -> None:
        self._file, self._seed, self.folder = recipe, seed, out / f"seed-{seed}"
        self.recipe = read_recipe(recipe)[0].model_copy(update={"seed": seed})
        self.arms: dict[str, Arm] = {}
        #: Where each run was made. A study may resume on another machine, whose minutes are not comparable.
        self.machines: dict[str, list[str]] = {}

    def run_recipe(self) -> None:
        self._note_machine("recipe", self.folder / "recipe/report.json")
        self.report = tracegym.run(self._file, self.folder / "recipe", self._seed)
        seconds = json.loads((self.folder / "recipe/run.json").read_text())["seconds"]
        for stage, folder in zip(self.report.stages, (None, "sft", "checkpoint"), strict=True):
            checkpoint = folder and tracegym.Checkpoint.read(self.folder / "recipe" / folder)
            self.arms[stage.name] = Arm(stage, seconds.get(stage.name, 0.0), checkpoint)

    def run_variants(self) -> None:
        recipe = self.recipe
        for name, change in GRPO_VARIANTS.items():
            options = dict(recipe.options(recipe.grpo)) | change
            self._arm(name, tracegym.train_grpo, self.folder / "recipe/sft", recipe.benchmark, **options)
        self._sft("every_tier", difficulty=[])
        # New traces and not more passes over the old ones, which is the better use of the time.
        stretch = 1 + self.arms["grpo"].seconds / self.arms["sft"].seconds
        self._sft("longer", tasks=round(recipe.collect.tasks * stretch))

    def _sft(self, name: str, **change: Any) -> None:
        recipe, store = self.recipe, self.folder / name / "traces.db"
        options = dict(recipe.options(recipe.collect)) | change
        tracegym.collect(options.pop("benchmark") or recipe.benchmark, store=store, resume=True, **options)
        self._arm(
            name, tracegym.train_sft, recipe.model, **dict(recipe.options(recipe.sft)) | {"store": store}
        )

    def _arm(self, name: str, train: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        folder, out = self.folder / name, self.folder / name / "checkpoint"
        self._note_machine(name, out / "config.json")
        seconds = train_once(folder, train, *arguments, **options)
        test = dict(self.recipe.options(self.recipe.eval))
        evaluation = tracegym.evaluate(
            self.recipe.benchmark, out, out=folder / "eval.json", resume=True, **test
        )
        self.arms[name] = Arm(evaluation, seconds, tracegym.Checkpoint.read(out))

    def _note_machine(self, name: str, finished: Path) -> None:
        self.machines[name] = note_machine(self.folder / name, running=not finished.exists())


def train_once(folder: Path, train: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """Into the folder's `checkpoint`, unless that is there. Returns the seconds of all sittings."""
    folder.mkdir(parents=True, exist_ok=True)
    clock, out = folder / "seconds", folder / "checkpoint"
    started = time.monotonic() - (float(clock.read_text() or 0) if clock.exists() else 0.0)

    def tick(*_: object) -> None:
        clock.write_text(str(time.monotonic() - started))

    if not (out / "config.json").exists():
        train(*arguments, out=out, resume=True, on_step=tick, **options)
        tick()
    return float(clock.read_text())


def note_machine(folder: Path, *, running: bool) -> list[str]:
    """The machines on which the folder's run was made. With `running`, this one is among them."""
    file = folder.with_name(f"{folder.name}.machines")
    used = file.read_text().splitlines() if file.exists() else []
    if running and (here := _machine()) not in used:
        used.append(here)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(used))
    return used


def _machine() -> str:
    device = this_machine()
    name = processor() if device.kind == "cpu" else device.name
    return f"{name} {'with' if device.bf16 else 'without'} bf16, threads: {torch.get_num_threads()}"
