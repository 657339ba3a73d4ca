"""GRPO: try each task several times through the real agent, and move toward the better attempts."""

import hashlib
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import torch

from tracegym.core.checkpoint import Stage
from tracegym.core.errors import TracegymError, warn
from tracegym.core.evaluation import Evaluation
from tracegym.core.progress import note, progress
from tracegym.core.registry import registry
from tracegym.core.runner import Runner
from tracegym.core.seeds import derive_seed
from tracegym.core.selection import draw_tasks, training_tasks
from tracegym.core.task import Task
from tracegym.core.training import GRPOSettings
from tracegym.core.trajectory import Trajectory
from tracegym.trainers.groups import Group, backward, group_examples, rewarded
from tracegym.trainers.policy import Policy

_WARM_UP_STEPS = 2


def train(
    policy: Policy,
    runner: Runner,
    weights: Mapping[str, float],
    settings: GRPOSettings,
    difficulty: Collection[int] = (),
) -> Stage:
    """`runner` runs the policy's model and computes the rewards that `weights` names."""
    tasks = training_tasks(runner.benchmark, settings.seed, difficulty)
    best = _Best(policy, runner, settings, difficulty)
    optimiser = torch.optim.AdamW(policy.parameters(), betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    if settings.beta:
        policy.fix_reference()
    history, digest = [], hashlib.sha256()
    best.consider(0)
    with progress("GRPO", settings.steps) as advance:
        for step in range(1, settings.steps + 1):
            started, batch = time.monotonic(), list(islice(tasks, settings.tasks_per_step))
            digest.update(ascii([(task.id, task.text) for task in batch]).encode())
            groups, metrics = _roll_out(runner, batch, weights, settings, step)
            metrics["rollout_seconds"] = time.monotonic() - started
            optimiser.param_groups[0]["lr"] = _learning_rate(settings, step)
            examples = group_examples(groups, settings, runner.limits.max_turns * runner.limits.max_tokens)
            if trees := policy.pack(examples):
                with policy.model.updating():
                    for _ in range(settings.updates_per_step):
                        metrics |= backward(policy, trees, settings)
                        metrics["grad_norm"] = float(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0))
                        optimiser.step()
                        optimiser.zero_grad()
                    policy.network.eval()
            metrics["seconds"] = time.monotonic() - started
            if step % settings.validate_every == 0 or step == settings.steps:
                metrics |= best.consider(step)
            history.append(metrics)
            registry().emit("train_step", trainer="grpo", step=step, metrics=metrics)
            advance(f"solved {metrics['solve_rate']:.0%}, mixed groups {metrics['mixed_groups']:.0%}")
    if not any(metrics["mixed_groups"] for metrics in history):
        remedy = "Train with SFT first, or choose tasks that the model solves some of the time."
        if all(metrics["solve_rate"] == 1 for metrics in history):
            remedy = "The model solved them all: use it as it is, or choose harder tasks."
        warn(f"Every task's attempts all got the same reward, so GRPO had nothing to learn from. {remedy}")
    data = {
        "tasks": settings.steps * settings.tasks_per_step,
        "difficulty": sorted(difficulty),
        "rewards": dict(weights),
        "limits": runner.limits.model_dump(),
        "sha256": digest.hexdigest(),
        **best.restore(),
    }
    return Stage(name="grpo", settings=settings.model_dump(), data=data, history=history)


def _learning_rate(settings: GRPOSettings, step: int) -> float:
    """A short warm-up, level until half way, then down in a line."""
    return settings.peak_rate * min(
        step / _WARM_UP_STEPS, 1, 2 * (settings.steps - step + 1) / settings.steps
    )


def _roll_out(
    runner: Runner, tasks: Sequence[Task], weights: Mapping[str, float], settings: GRPOSettings, step: int
) -> tuple[list[Group], dict[str, float]]:
    each = settings.rollouts
    runner = replace(runner, temperature=settings.temperature, tags={"stage": "rollout", "step": str(step)})
    attempts = [task for task in tasks for _ in range(each)]
    rollouts = runner.run_all(
        (task, derive_seed(settings.seed, step, at)) for at, task in enumerate(attempts)
    )
    groups = [rewarded(rollouts[at : at + each], weights) for at in range(0, len(rollouts), each)]
    kept = [pair for group in groups for pair in group]
    if not kept:
        first = rollouts[0]
        cause = first.score.absent if first.score else first.error
        raise TracegymError(f"No rollout of step {step} could be scored: {cause}")
    metrics = {
        "solve_rate": _solve_rate([rollout for rollout, _ in kept]),
        "reward": sum(reward for _, reward in kept) / len(kept),
        "mixed_groups": sum(len({reward for _, reward in group}) > 1 for group in groups) / len(groups),
        "truncated": sum(rollout.status == "truncated" for rollout, _ in kept) / len(kept),
        "infra_errors": float(sum(rollout.status == "infra_error" for rollout in rollouts)),
        "left_out": float(len(rollouts) - len(kept)),
    }
    for family in sorted({task.family for task in tasks if task.family}):
        if members := [rollout for rollout, _ in kept if rollout.task and rollout.task.family == family]:
            metrics[f"solve_rate/{family}"] = _solve_rate(members)
    return groups, metrics


def _solve_rate(rollouts: Sequence[Trajectory]) -> float:
    return sum(rollout.solved for rollout in rollouts) / len(rollouts)


class _Best:
    """The weights that solved most validation tasks; the later ones on a tie."""

    def __init__(
        self, policy: Policy, runner: Runner, settings: GRPOSettings, difficulty: Collection[int]
    ) -> None:
        self._policy = policy
        self._runner = replace(runner, temperature=0.0, tags={"stage": "validation"})
        tasks = draw_tasks(runner.benchmark, "validation", settings.seed, difficulty)
        self._tasks = list(islice(tasks, settings.validation_tasks))
        self._rates: dict[int, float] = {}
        self._step, self._weights = 0, list[torch.Tensor]()

    def consider(self, step: int) -> dict[str, float]:
        rate = Evaluation.of(self._runner.run_all((task, 0) for task in self._tasks)).rate
        if rate is None:
            return {}
        if rate >= max(self._rates.values(), default=0.0):
            self._step = step
            self._weights = [each.detach().to("cpu", copy=True) for each in self._policy.parameters()]
        self._rates[step] = rate
        note(f"Validation after {step} steps of GRPO: {rate:.0%} of {len(self._tasks)} tasks.")
        return {"validation_rate": rate}

    def restore(self) -> dict[str, object]:
        if not self._rates:
            return {}
        with self._policy.model.updating(), torch.no_grad():
            for parameter, kept in zip(self._policy.parameters(), self._weights, strict=True):
                parameter.copy_(kept)
        note(f"Keeping the weights of step {self._step}, the best on validation.")
        return {
            "kept_step": self._step,
            "validation_rates": {str(at): rate for at, rate in self._rates.items()},
        }
