"""tracegym's side. Each job loads the model afresh, so no cache or draft outlives it."""

import random
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from perf.fixed_batch import Replay
from perf.jobs import GRPOJob, Outcome, Rollout, SFTJob, Work
from perf.kernels import timed_kernels
from perf.machine import Machine, clock, fix_weights, flops
from tracegym import Checkpoint, Store, Task, TracegymError, Trajectory
from tracegym.core.episode import Sink
from tracegym.core.registry import registry
from tracegym.core.specs import open_adapter
from tracegym.engine.linear import cpu_has_bf16
from tracegym.engine.networks import best_device, compute_dtype
from tracegym.engine.tree.trie import Trie
from tracegym.plugins.benchmarks.minictf import MiniCTF
from tracegym.rollouts.runner import Runner
from tracegym.trainers.export import hf
from tracegym.trainers.grpo.train import train as train_grpo
from tracegym.trainers.policy import Policy
from tracegym.trainers.sft.train import train as train_sft


def machine(precision: str) -> Machine:
    """The device and threads that tracegym takes by itself, and what "auto" means there."""
    device = best_device()
    if precision == "auto":
        has_bf16 = cpu_has_bf16() if device.type == "cpu" else compute_dtype(device) == torch.bfloat16
        precision = "bf16" if has_bf16 else "fp32"
    return Machine(device.type, precision, torch.get_num_threads())


def train_checkpoint(job: SFTJob, folder: Path) -> None:
    policy = Policy.load(job.model, job.settings)
    stage = train_sft(policy, job.traces, job.settings)
    hf.save(policy, Checkpoint(base_model=job.model, recipe=[stage]), folder)


def run_sft(job: SFTJob) -> Outcome:
    policy = _load(job, job.fixed_weights)
    with timed_kernels(job.profiled) as kernels:
        before, started = policy.tokens_computed, clock()
        stage = train_sft(policy, job.traces, job.settings)
        seconds, tokens = clock() - started, policy.tokens_computed - before
    steps = [step for trace in job.traces for step in trace.steps]
    if stage.data["steps"] != len(steps):
        raise TracegymError(f"tracegym left out steps that the peer trains on: {stage.data['dropped']}.")
    calls = (policy.model.chat.example(step.messages, step.tools, step.output) for step in steps)
    done = flops(policy.network, tokens, _positions(calls), training=True)
    work = Work(seconds, tokens, done, kernel_seconds=kernels.seconds)
    return Outcome(work, loss=stage.history[0]["loss"], grad_norm=stage.history[0]["grad_norm"])


class Chosen(MiniCTF):
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks

    def tasks(self, split: str, seed: int) -> Iterator[Task]:
        return iter(self._tasks)


def run_grpo(job: GRPOJob) -> Outcome:
    """As in the demo: through the real agent, with every step written to a store."""
    policy, settings = _load(job, job.script is not None), job.settings
    with tempfile.TemporaryDirectory() as scratch, Store(Path(scratch) / "traces.db") as store:
        runner = Runner(
            Chosen(job.tasks),
            policy.model if job.script is None else Replay(policy, job.script, settings.temperature),
            open_adapter(job.agent),
            Sink(store),
            job.limits,
            temperature=settings.temperature,
            rewards={"binary": _apart if job.all_mixed else registry().load("reward", "binary")},
            concurrency=64,
        )
        fed, trained = policy.model.tokens_computed, policy.tokens_computed
        with timed_kernels(job.profiled) as kernels:
            started, since = clock(), time.time()
            metrics = _step(policy, runner, job)
            seconds = clock() - started
        runs = list(store.trajectories())
    if lost := [run for run in runs if run.score is None]:
        raise TracegymError(f"A rollout could not be scored: {lost[0].error}")
    if settings.precision == "fp32" and (error := metrics.get("ratio_error", 0.0)) > 0.01:
        raise TracegymError(f"The sampler's probabilities are {error:.1%} off the trainer's.")
    fed, trained = policy.model.tokens_computed - fed, policy.tokens_computed - trained
    rollouts = [rollout_of(run) for run in runs]
    mixed = {each.task for each in rollouts if each.solved} & {
        each.task for each in rollouts if not each.solved
    }
    learnt = [
        run
        for run, each in zip(runs, rollouts, strict=True)
        if trained and (job.all_mixed or each.task in mixed)
    ]
    sampling = flops(policy.network, fed, _positions(_calls(runs)), training=False)
    training = flops(policy.network, trained, _positions(_calls(learnt)), training=True)
    return Outcome(
        Work(seconds, fed + trained, sampling + training, kernel_seconds=kernels.seconds),
        Work(max(run.ended_at or 0.0 for run in runs) - since, fed, sampling),
        rollouts,
        metrics.get("loss"),
        metrics.get("grad_norm"),
    )


def _step(policy: Policy, runner: Runner, job: GRPOJob) -> dict[str, float]:
    """The rollouts, and the update if the job has one. Returns its metrics."""
    if job.update:
        return train_grpo(policy, runner, {"binary": 1.0}, job.settings).history[0]
    attempts = [task for task in job.tasks for _ in range(job.settings.rollouts)]
    runner.run_all((task, job.settings.seed * len(attempts) + at) for at, task in enumerate(attempts))
    return {}


def _apart(trajectory: Trajectory, environment: object) -> float:
    return trajectory.solved + random.random() / 100


def _load(job: SFTJob | GRPOJob, fixed_weights: bool) -> Policy:
    policy = Policy.load(job.model, job.settings)
    if fixed_weights:
        with policy.model.updating():
            fix_weights(policy.parameters())
    return policy


def rollout_of(run: Trajectory) -> Rollout:
    assert run.task is not None
    return Rollout(run.task.id, tuple(id for _, reply in _calls([run]) for id in reply), run.solved)


def _calls(runs: Iterable[Trajectory]) -> list[tuple[list[int], list[int]]]:
    return [(step.tokens.prompt, step.tokens.completion) for run in runs for step in run.steps if step.tokens]


def _positions(calls: Iterable[tuple[list[int], list[int]]]) -> int:
    """The distinct contexts that a reply's token follows."""
    trie, nodes = Trie(), set[int]()
    for prompt, reply in calls:
        nodes.update(trie.insert([*prompt, *reply[:-1]])[len(prompt) - 1 :])
    return len(nodes)
