"""The rows `rollout` and `grpo_step`."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from perf import workloads
from perf.bench import Bench, chat_format
from perf.fixed_batch import ROLLOUTS, script_of
from perf.jobs import GRPOJob, Outcome, SFTJob
from perf.results import Row, agreement, compared
from perf.sides import alternate
from tracegym import TracegymError
from tracegym.core.progress import note

GENERATIONS = ("generate", "continuous_batching")


def rows(bench: Bench, *, update: bool) -> dict[str, Row]:
    """With `update`, both rows from the same steps. Each repeat has a fresh model and the next tasks."""
    model, count = str(_checkpoint(bench)), bench.scaled(4)
    sizes = {"steps": 1, "tasks_per_step": count, "rollouts": 2 * bench.scaled(4), "validation_tasks": 0}
    jobs = [
        GRPOJob(
            model,
            workloads.demo_tasks(at * count, count),
            bench.settings(bench.recipe.grpo, **sizes, seed=at),
            bench.recipe.limits,
            bench.recipe.agent,
            update,
        )
        for at in range(bench.repeats)
    ]
    check = _check(bench, jobs[0])
    trials = _trials(bench, jobs[0])
    chosen = max(trials, key=lambda name: trials[name]["tokens_per_second"])
    for name, trial in trials.items():
        why = "chosen" if name == chosen else "slower"
        trial["verdict"] = f"{why}, {trial['tokens_per_second']:,.1f} sampled tokens a second"
    pairs = alternate(jobs, partial(bench.ours, "perf.ours:run_grpo"), partial(_peer, bench, chosen))
    rollouts = [(ours.rollouts, peer.rollouts) for ours, peer in pairs]
    sampling = [(ours.sampling or ours.whole, peer.sampling or peer.whole) for ours, peer in pairs]
    found = {"rollout": compared(bench, 6, sampling, rollouts, per_sampled_token=True)}
    if update:
        found["grpo_step"] = compared(bench, 6, [(ours.whole, peer.whole) for ours, peer in pairs], rollouts)
    return {name: row | {"check": check, "peer_options": trials} for name, row in found.items()}


def _peer(bench: Bench, generation: str, job: GRPOJob) -> Outcome:
    outcome: Outcome = bench.peer("perf.peer.grpo:run_grpo", job, bench.machine, generation)
    return outcome


def _check(bench: Bench, like: GRPOJob) -> Row:
    """One whole step of each side on the same scripted rollouts, in fp32: bf16 could hide a small fault."""
    traces = workloads.demo_traces(bench.recipe, 2)
    tasks, script = [trace.task for trace in traces if trace.task], script_of(traces, chat_format(like.model))

    def step(precision: str) -> Row:
        settings = bench.settings(like.settings, tasks_per_step=2, rollouts=ROLLOUTS, precision=precision)
        job = replace(like, tasks=tasks, settings=settings, update=True, script=script)
        return agreement(precision, bench.ours("perf.ours:run_grpo", job), _peer(bench, "generate", job))

    if not (check := step("fp32"))["same"]:
        raise TracegymError(f"The two sides' GRPO losses differ: {check}")
    if like.update and like.settings.precision != "fp32":
        step(like.settings.precision)  # warms up the kernels that are timed
    return check


def _trials(bench: Bench, like: GRPOJob) -> dict[str, Row]:
    """Each of the peer's ways of sampling, on a task that no repeat has. It also warms up both samplers."""
    job = replace(like, tasks=workloads.demo_tasks(bench.repeats * len(like.tasks), 1), update=False)
    bench.ours("perf.ours:run_grpo", job)
    trials: dict[str, dict[str, Any]] = {}
    for name in [bench.generation] if bench.generation else GENERATIONS:
        outcome = _peer(bench, name, job)
        sampled = sum(len(each.sampled) for each in outcome.rollouts)
        trials[name] = {"tokens_per_second": sampled / outcome.whole.seconds}
    return trials


def _checkpoint(bench: Bench) -> Path:
    if bench.checkpoint:
        return bench.checkpoint
    recipe = bench.recipe
    digest = hashlib.sha256(recipe.model_dump_json(include={"model", "traces", "sft"}).encode()).hexdigest()
    folder = bench.cache / f"sft-{digest[:8]}"
    if not (folder / "config.json").exists():
        note(f"Training the demo's SFT checkpoint into {folder}, once. --checkpoint takes one that you have.")
        job = SFTJob(recipe.model, workloads.demo_traces(recipe, recipe.traces), recipe.sft)
        bench.ours("perf.ours:train_checkpoint", job, folder)
    return folder
