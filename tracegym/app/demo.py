"""The shipped recipe: a small pretrained model learns `minictf`, and is measured after each stage."""

import gc
import json
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path

from tracegym.app.report import FILE, write_html
from tracegym.core.errors import TracegymError
from tracegym.core.noun import Settings
from tracegym.core.registry import registry
from tracegym.core.settings import GRPOSettings, SFTSettings
from tracegym.core.specs import ModelSpec, open_adapter, open_benchmark, open_model
from tracegym.core.system.files import make_folder, write_whole
from tracegym.core.system.progress import note
from tracegym.evaluation.results import Evaluation
from tracegym.pipeline.destinations import check_folder
from tracegym.pipeline.grpo import TrainingRun
from tracegym.pipeline.recipe.report import Report, StageResult, view_command
from tracegym.pipeline.recipe.stages import libraries_frozen
from tracegym.pipeline.running import check_store, first_tasks, recording_to, run_tasks
from tracegym.recorders.sqlite import trainings
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.session import Limits

BENCHMARK = "minictf:basic"
TEACHER = (
    "The teacher is a script, not a model. It gave traces for tier 1 only; "
    "on tiers 2 and 3, GRPO had nothing but the verifier."
)


class Recipe(Settings):
    """Chosen on the validation split, with other seeds than the reported ones."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    agent: str = "langchain"
    test_tasks: int = 110
    traces: int = 384
    limits: Limits = Limits(max_turns=7, max_tokens=64, timeout=3600)
    sft: SFTSettings = SFTSettings(epochs=1, learning_rate=1e-3)
    grpo: GRPOSettings = GRPOSettings(
        steps=10, tasks_per_step=7, learning_rate=2.5e-4, validation_tasks=21, validate_every=10
    )


def demo(out: str | os.PathLike[str] | None = None, seed: int = 0) -> Report:
    """Run the demo. Without `out` it takes runs/demo, or the next of runs/demo-2, ... that is free."""
    names = (Path("runs/demo" if number == 1 else f"runs/demo-{number}") for number in count(1))
    return run_recipe(
        Recipe(), next(name for name in names if not name.exists()) if out is None else Path(out), seed
    )


def run_recipe(recipe: Recipe, out: Path, seed: int) -> Report:
    started = time.monotonic()
    sft = SFTSettings(**recipe.sft.model_dump() | {"seed": seed})
    grpo = GRPOSettings(**recipe.grpo.model_dump() | {"seed": seed})
    check_folder(out, ("sft", "checkpoint", "report.json", FILE, "evaluations"))
    check_store(out / "traces.db")
    benchmark, adapter = open_benchmark(BENCHMARK), open_adapter(recipe.agent)
    train_sft, train_grpo = registry().load("trainer", "sft"), registry().load("trainer", "grpo")
    from tracegym.trainers.journal import Journal  # it needs torch, which the line above has found

    note(f"Training {recipe.model} on made-up security puzzles, through a {recipe.agent} agent.\n{TEACHER}")
    run = TrainingRun(recipe.model, out / "sft")
    with libraries_frozen(), ExitStack() as stack:
        base = open_model(recipe.model)
        make_folder(out)
        sink = stack.enter_context(recording_to(out / "traces.db"))
        note(f"To watch it in a browser: {view_command(out)}")
        runner = Runner(
            benchmark, open_model("expert", benchmark), adapter, sink, recipe.limits, concurrency=56
        )
        stages = _Stages(runner, recipe.test_tasks, seed, out / "evaluations")
        stages.measure("base", base)
        del base

        tasks = first_tasks(benchmark, recipe.traces, "train", seed, [1])
        traces = run_tasks("Collecting traces", replace(runner, tags={"stage": "collect"}), tasks, seed)
        gc.collect()
        policy = run.load(sft)
        with trainings.recorded(sink.recorder, "sft", recipe.model, out / "sft", sft) as keep:
            solved = [each for each in traces if each.solved]
            run.save(policy, train_sft(policy, solved, sft, journal=Journal(listeners=[keep])))
        del policy, traces, solved
        stages.measure("sft", out / "sft")

        # GRPO starts from the saved weights, with a LoRA of its own.
        run = TrainingRun(out / "sft", out / "checkpoint")
        policy = run.load(grpo)
        rewards, weights = {"binary": registry().load("reward", "binary")}, {"binary": 1.0}
        learner = replace(runner, model=policy.model, rewards=rewards)
        with trainings.recorded(
            sink.recorder, "grpo", out / "sft", out / "checkpoint", grpo, weights
        ) as keep:
            stage = train_grpo(policy, learner, weights, grpo, [2, 3], journal=Journal(listeners=[keep]))
            checkpoint = run.save(policy, stage)
        del policy, learner
        stages.measure("grpo", out / "checkpoint")
    report = Report(
        seconds=time.monotonic() - started, seed=seed, folder=str(out), teacher=TEACHER, stages=stages.results
    )
    write_whole(out / "report.json", json.dumps(report.model_dump(), indent=2) + "\n")
    final = report.stages[-1].model_dump(include={"tasks", "solved", "rate", "ci95", "settings"})
    checkpoint.model_copy(update={"evaluation": final}).write(out / "checkpoint")
    used = recipe.model_dump() | {"sft": sft.model_dump(), "grpo": grpo.model_dump()}
    write_html(report, used, f"tracegym demo --seed {seed}", BENCHMARK)
    return report


class _Stages:
    """Measures each stage's model on the same test tasks, loaded as a user would load it.

    Nothing is ever chosen by these results.
    """

    def __init__(self, runner: Runner, tasks: int, seed: int, folder: Path) -> None:
        self.results: list[StageResult] = []
        self._runner, self._seed, self._folder = runner, seed, folder
        self._tasks = first_tasks(runner.benchmark, tasks, "test", seed, ())
        self._since = time.monotonic()

    def measure(self, name: str, model: ModelSpec) -> None:
        gc.collect()  # the stage before has left a network behind
        runner = replace(self._runner, model=open_model(model), tags={"stage": name})
        trajectories = run_tasks(f"Evaluating {name}", runner, self._tasks, self._seed)
        del runner
        gc.collect()
        settings = {"benchmark": BENCHMARK, "split": "test", "seed": self._seed, "temperature": 0.0}
        evaluation = Evaluation.of(trajectories, **settings, **self._runner.limits.model_dump())
        if not evaluation.tasks:
            raise TracegymError(f"No episode could be scored. The first cause: {trajectories[0].error}")
        make_folder(self._folder)
        write_whole(self._folder / f"{name}.json", evaluation.to_json())
        before, now = self.results[-1] if self.results else None, time.monotonic()
        self.results.append(StageResult.following(before, name, evaluation, now - self._since))
        self._since = now
