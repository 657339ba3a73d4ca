"""Each way to go on from a few BabyAI traces, with the same compute."""

import math
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from transformers import AutoTokenizer

import tracegym
from perf.study.arms import note_machine, train_once
from tracegym.core.chat import ChatFormat
from tracegym.evaluation.results import Evaluation
from tracegym.pipeline.recipe.settings import read_recipe
from tracegym.plugins.benchmarks.babyai import BabyAI, action_in
from tracegym.trainers.examples import example_of

START, TRACES = "few-traces", 50
#: What each run of SFT changes in the recipe's settings.
FEW: dict[str, Any] = {"epochs": 2}
MORE: dict[str, Any] = {"epochs": 1, "batch_size": 2, "lora_scale": 2, "learning_rate": 1e-3}
#: The start solves all of tier 1, so every method spends its budget on the others.
TIERS = [2, 3]
DAGGER: dict[str, Any] = {
    "teacher": "expert",
    "tasks_per_step": 24,
    "batch_size": 2,
    "learning_rate": 4e-4,
    "temperature": 0.5,
    "max_mistakes": 3,  # a lost student repeats one mistake, which would outweigh all else
    "max_turns": 24,
}
GRPO: dict[str, Any] = {"tasks_per_step": 3, "rollouts": 4, "learning_rate": 2.5e-4, "max_turns": 20}
#: What each changes in GRPO's settings.
GRPO_ARMS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "grpo-composite": {"rewards": {"composite": 1}},
    "grpo-curriculum": {"curriculum": "adaptive"},
}
NAMES = (START, "more-traces", "dagger", *GRPO_ARMS)
MAX_TURNS = 24


class Signal(NamedTuple):
    steps: int
    rollouts: int
    #: The share of groups whose rewards differ.
    mixed: float
    #: Of the actions in failed rollouts, the share that the expert would have taken too.
    as_expert: float


class Arm:
    """`budget` is in token passes, and `tasks` counts the validation tasks that measure it."""

    def __init__(self, recipe: Path, out: Path, name: str, budget: int, tasks: int) -> None:
        self.name, self.folder, self._start = name, out / name, out / START / "checkpoint"
        self._recipe, self._budget, self._tasks = read_recipe(recipe)[0], budget, tasks
        self._result = self.folder / "validation.json"
        self._store = self.folder / "traces.db"

    @property
    def is_finished(self) -> bool:
        return self._result.exists()

    def run(self) -> None:
        recipe = self._recipe
        if self.name != START and not (self._start / "config.json").exists():
            raise tracegym.InputError(f"{self.name} goes on from the run {START}. Make that first.")
        note_machine(self.folder, running=True)
        rounds = {"steps": 1000, "token_budget": self._budget, "store": self._store, "difficulty": TIERS}
        rounds |= recipe.model_dump(include={"max_tokens", "timeout"})
        if self.name == START:
            self._collect(tasks=TRACES, seed=0)
            self._imitate(recipe.model, **FEW)
        elif self.name == "more-traces":
            self._collect_for_budget()
            self._imitate(self._start, **MORE)
        elif self.name == "dagger":
            options = DAGGER | rounds
            train_once(self.folder, tracegym.train_dagger, self._start, recipe.benchmark, **options)
        else:
            options = GRPO | GRPO_ARMS[self.name] | rounds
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

    def signal(self) -> Signal:
        """What a GRPO run had to learn from."""
        history, game = tracegym.Checkpoint.read(self.checkpoint).recipe[-1].history, BabyAI()
        with closing(tracegym.open_traces(self._store)) as traces:
            runs = [run for run in traces.trajectories() if run.tags.get("stage") == "rollout"]
        as_expert = [
            action_in(step.output.content or "") == action_in(game.advise(run.task, step.messages))
            for run in runs
            for step in run.steps
            if not run.solved
        ]
        mixed = fmean(each["mixed_groups"] for each in history)
        return Signal(len(history), len(runs), mixed, fmean(as_expert or [0]))

    def _collect(self, **options: Any) -> None:
        tracegym.collect(self._recipe.benchmark, "expert", store=self._store, resume=True, **options)

    def _collect_for_budget(self) -> None:
        """Traces differ in length, so their number is found by trying."""
        tasks, left = 1, float(self._budget)
        while left > 0:
            self._collect(tasks=tasks, seed=1, difficulty=TIERS)
            spent = MORE["epochs"] * _passes_over(self._store, self._start)
            left = self._budget - spent
            tasks += math.ceil(min(left / (spent or 1), 2) * tasks / 2)

    def _imitate(self, model: str | Path, **changes: Any) -> None:
        options = dict(self._recipe.options(self._recipe.sft)) | changes | {"store": self._store}
        train_once(self.folder, tracegym.train_sft, model, **options)


def passes_of(checkpoint: Path, stage: int = -1) -> float:
    """The token passes of a stage. SFT's are counted from the traces beside the checkpoint."""
    trained = tracegym.Checkpoint.read(checkpoint).recipe[stage]
    if trained.name != "sft":
        return sum(each["token_passes"] for each in trained.history)
    return trained.settings["epochs"] * _passes_over(checkpoint.with_name("traces.db"), checkpoint)


def _passes_over(store: Path, model: Path) -> float:
    """Of one epoch of SFT on the expert's solves."""
    chat = ChatFormat(AutoTokenizer.from_pretrained(model))
    with closing(tracegym.open_traces(store)) as traces:
        ends = [run.steps[-1] for run in traces.trajectories() if run.origin == "expert" and run.solved]
    return 2.0 * sum(len(example_of(each, chat)[0].inputs) for each in ends)
