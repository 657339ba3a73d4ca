"""The rows `rollout`, `grpo_step` and `rollout_server`."""

import hashlib
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from perf import workloads
from perf.bench import Bench, chat_format
from perf.fixed_batch import ROLLOUTS, script_of
from perf.jobs import GRPOJob, Outcome, SFTJob
from perf.results import Row, agreement, compared, fastest, with_ceiling
from perf.sides import alternate
from tracegym import InputError, TracegymError, export_checkpoint
from tracegym.core.system.progress import note

GENERATIONS = ("generate", "continuous_batching")
_SPEED = "{:,.1f} sampled tokens a second"
_SERVER_FLAGS = (
    "--parallel {slots} --kv-unified --no-cache-idle-slots --flash-attn on",
    "--parallel {slots} --no-kv-unified --flash-attn off",
    "--parallel {slots} --no-kv-unified --flash-attn off --spec-type ngram-mod "
    "--spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 12",
)


def rows(bench: Bench, *, update: bool) -> dict[str, Row]:
    """With `update`, both rows from the same steps. Each repeat has a fresh model and the next tasks."""
    jobs = _jobs(bench, update=update)
    check = _check(bench, jobs[0])
    trials = _trials(bench, jobs[0])
    chosen = fastest(trials, _SPEED)
    pairs = alternate(jobs, partial(bench.ours, "perf.ours:run_grpo"), partial(_peer, bench, chosen))
    rollouts = [(ours.rollouts, peer.rollouts) for ours, peer in pairs]
    sampling = [(ours.sampling or ours.whole, peer.sampling or peer.whole) for ours, peer in pairs]
    found = {"rollout": compared(bench, 6, sampling, rollouts, per_sampled_token=True)}
    if update:
        row = compared(bench, 8, [(ours.whole, peer.whole) for ours, peer in pairs], rollouts)
        found["grpo_step"] = with_ceiling(bench, row, "perf.ours:run_grpo", jobs[0])
    return {name: row | {"check": check, "peer_options": trials} for name, row in found.items()}


def _jobs(bench: Bench, *, update: bool) -> list[GRPOJob]:
    model, count, recipe = str(checkpoint_of(bench)), bench.scaled(4), bench.recipe
    sizes = {"steps": 1, "tasks_per_step": count, "rollouts": 2 * bench.scaled(4), "validation_tasks": 0}
    return [
        GRPOJob(
            model,
            workloads.demo_tasks(at * count, count),
            bench.settings(recipe.grpo, **sizes, seed=at),
            recipe.limits,
            recipe.agent,
            update,
            all_mixed=True,
        )
        for at in range(bench.repeats)
    ]


def rollout_server(bench: Bench) -> Row:
    """Beside the llama-server on the path, with weights of the same precision."""
    if not shutil.which("llama-server"):
        raise InputError("rollout_server needs llama-server on the path. Build it for this processor.")
    jobs, machine = _jobs(bench, update=False), bench.machine
    slots = str(len(jobs[0].tasks) * jobs[0].settings.rollouts)
    common = ["--threads", str(machine.threads), "--ctx-size", str(1024 * int(slots)), "--no-webui"]
    with tempfile.TemporaryDirectory() as scratch:
        gguf, precision = f"{scratch}/model.gguf", {"fp32": "f32"}.get(machine.precision, machine.precision)
        export_checkpoint(jobs[0].model, gguf, "gguf", quantize=precision)

        def peer(flags: str, job: GRPOJob) -> Outcome:
            given = [*common, *flags.format(slots=slots).split()]
            outcome: Outcome = bench.peer("perf.peer.llama_cpp:run", job, gguf, given)
            return outcome

        warm_up = replace(
            jobs[0], tasks=jobs[0].tasks[:1], settings=jobs[0].settings.model_copy(update={"rollouts": 2})
        )
        bench.ours("perf.ours:run_grpo", warm_up)
        peer(_SERVER_FLAGS[0], warm_up)
        tried = {flags: peer(flags, jobs[0]) for flags in _SERVER_FLAGS}
        trials = {flags.format(slots=slots): _speed(outcome) for flags, outcome in tried.items()}
        chosen = _SERVER_FLAGS[[*trials].index(fastest(trials, _SPEED))]
        pairs = alternate(jobs, partial(bench.ours, "perf.ours:run_grpo"), partial(peer, chosen))
    work = [(ours.sampling or ours.whole, theirs.whole) for ours, theirs in pairs]
    rollouts = [(ours.rollouts, theirs.rollouts) for ours, theirs in pairs]
    return compared(bench, 2, work, rollouts, per_sampled_token=True) | {"peer_options": trials}


def _speed(outcome: Outcome) -> Row:
    return {"tokens_per_second": sum(len(each.sampled) for each in outcome.rollouts) / outcome.whole.seconds}


def _peer(bench: Bench, generation: str, job: GRPOJob) -> Outcome:
    outcome: Outcome = bench.peer("perf.peer.grpo:run_grpo", job, bench.machine, generation)
    return outcome


def _check(bench: Bench, like: GRPOJob) -> Row:
    """One whole step of each side on the same scripted rollouts, in fp32: bf16 could hide a small fault."""
    traces = workloads.demo_traces(bench.recipe, 2)
    tasks, script = [trace.task for trace in traces if trace.task], script_of(traces, chat_format(like.model))

    def step(precision: str) -> Row:
        settings = bench.settings(like.settings, tasks_per_step=2, rollouts=ROLLOUTS, precision=precision)
        job = replace(like, tasks=tasks, settings=settings, update=True, script=script, all_mixed=False)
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
    return {
        name: _speed(_peer(bench, name, job))
        for name in ([bench.generation] if bench.generation else GENERATIONS)
    }


def checkpoint_of(bench: Bench) -> Path:
    if bench.checkpoint:
        return bench.checkpoint
    recipe = bench.recipe
    digest = hashlib.sha256(recipe.model_dump_json(include={"model", "traces", "sft"}).encode()).hexdigest()
    folder = bench.cache / f"sft-{digest[:8]}"
    if not (folder / "config.json").exists():
        note(f"Training an SFT checkpoint into {folder}, once. --checkpoint takes one that you have.")
        job = SFTJob(recipe.model, workloads.demo_traces(recipe, recipe.traces), recipe.sft)
        bench.ours("perf.ours:train_checkpoint", job, folder)
    return folder
