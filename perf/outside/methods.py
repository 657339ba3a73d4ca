"""Each way to go on from a few BabyAI traces, with the same compute."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

import tracegym
from perf.study.arms import note_machine, train_once
from tracegym.core.chat import ChatFormat
from tracegym.evaluation.results import Evaluation
from tracegym.pipeline.recipe.settings import read_recipe
from tracegym.trainers.examples import example_of

START, TRACES = "few-traces", 50
GRPO: dict[str, Any] = {"tasks_per_step": 4, "rollouts": 4, "learning_rate": 2.5e-4, "max_turns": 16}
#: What each changes in GRPO's settings.
GRPO_ARMS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "grpo-composite": {"rewards": {"composite": 1}},
    "grpo-curriculum": {"curriculum": "adaptive"},
    "grpo-steps": {"step_weight": 1.0},
    "grpo-prefix": {"teacher": "expert"},
}
NAMES = (START, "more-traces", "dagger", *GRPO_ARMS)
MAX_TURNS = 24


class Arm:
    """`budget` is in token passes, and `tasks` counts the validation tasks that measure it."""

    def __init__(self, recipe: Path, out: Path, name: str, budget: int, tasks: int) -> None:
        self.name, self.folder, self._start = name, out / name, out / START / "checkpoint"
        self._recipe, self._budget, self._tasks = read_recipe(recipe)[0], budget, tasks
        self._result = self.folder / "validation.json"

    @property
    def is_finished(self) -> bool:
        return self._result.exists()

    def run(self) -> None:
        recipe, store = self._recipe, self.folder / "traces.db"
        if self.name != START and not (self._start / "config.json").exists():
            raise tracegym.InputError(f"{self.name} goes on from the run {START}. Make that first.")
        note_machine(self.folder, running=True)
        rounds = {"steps": 1000, "token_budget": self._budget, "store": store}
        if self.name == START:
            self._imitate(recipe.model, TRACES, seed=0)
        elif self.name == "more-traces":
            self._imitate(self._start, math.ceil(TRACES * self._budget / passes_of(self._start)), seed=1)
        elif self.name == "dagger":
            options = dict(recipe.options(recipe.dagger)) | rounds
            train_once(self.folder, tracegym.train_dagger, self._start, recipe.benchmark, **options)
        else:
            options = GRPO | GRPO_ARMS[self.name] | rounds | {"max_tokens": recipe.max_tokens}
            train_once(self.folder, tracegym.train_grpo, self._start, recipe.benchmark, **options)
        measure = {"split": "validation", "tasks": self._tasks, "max_turns": MAX_TURNS}
        options = dict(recipe.options(recipe.eval)) | measure
        tracegym.evaluate(recipe.benchmark, self.checkpoint, out=self._result, resume=True, **options)

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def evaluation(self) -> Evaluation:
        return Evaluation.model_validate_json(self._result.read_bytes())

    def _imitate(self, model: str | Path, traces: int, seed: int) -> None:
        recipe, store = self._recipe, self.folder / "traces.db"
        tracegym.collect(recipe.benchmark, "expert", store=store, tasks=traces, seed=seed, resume=True)
        train_once(
            self.folder, tracegym.train_sft, model, **dict(recipe.options(recipe.sft)) | {"store": store}
        )


def passes_of(checkpoint: Path, stage: int = -1) -> float:
    """The token passes of a stage. SFT's are counted from the traces beside the checkpoint."""
    trained = tracegym.Checkpoint.read(checkpoint).recipe[stage]
    if trained.name != "sft":
        return sum(each["token_passes"] for each in trained.history)
    chat = ChatFormat(AutoTokenizer.from_pretrained(checkpoint))
    with closing(tracegym.open_traces(checkpoint.with_name("traces.db"))) as traces:
        ends = [run.steps[-1] for run in traces.trajectories() if run.origin == "expert" and run.solved]
    return 2.0 * trained.settings["epochs"] * sum(len(example_of(each, chat)[0].inputs) for each in ends)
