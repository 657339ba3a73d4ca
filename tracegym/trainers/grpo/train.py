"""GRPO: try each task several times through the real agent, and move toward the better attempts."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from tracegym.core.checkpoint import Stage
from tracegym.core.errors import TracegymError
from tracegym.core.protocols import Model
from tracegym.core.settings import GRPOSettings
from tracegym.core.specs import open_model
from tracegym.core.trajectory import Task, Trajectory
from tracegym.rollouts.runner import Runner
from tracegym.trainers.grpo import health
from tracegym.trainers.grpo.groups import Group, rewarded, update, without_calls_before
from tracegym.trainers.grpo.rollouts import Rollouts, guided_groups
from tracegym.trainers.journal import Journal
from tracegym.trainers.loop import Round, run_rounds, solve_metrics
from tracegym.trainers.network.loading import within_memory
from tracegym.trainers.policy import Policy


@within_memory()
def train(
    policy: Policy,
    runner: Runner,
    weights: Mapping[str, float],
    settings: GRPOSettings,
    difficulty: Collection[int] = (),
    *,
    journal: Journal | None = None,
) -> Stage:
    """`runner` runs the policy's model and computes the rewards that `weights` names."""
    if settings.beta:
        policy.fix_reference()
    teacher = open_model(settings.teacher, runner.benchmark) if settings.teacher else None
    with Rollouts(policy, runner, settings) as rollouts:
        method = _GRPO(policy, weights, settings, teacher, rollouts)
        stage = run_rounds(method, policy, runner, settings, difficulty, journal or Journal())
    return stage.model_copy(update={"data": stage.data | {"rewards": dict(weights)}})


@dataclass
class _GRPO:
    policy: Policy
    weights: Mapping[str, float]
    settings: GRPOSettings
    teacher: Model | None
    source: Rollouts
    #: The sampler's version before the last update. What it sampled before that is too old to learn from.
    oldest: int = 0
    name = "grpo"
    title = "GRPO"

    @property
    def ahead(self) -> int:
        return int(self.source.overlapping)

    def learn(self, runner: Runner, optimiser: torch.optim.Optimizer, tasks: list[Task], step: int) -> Round:
        started, overlapping = time.monotonic(), self.source.overlapping
        runner = replace(runner, tags={"stage": "rollout", "step": str(step)})
        ended = self.source.take(runner, tasks, step)
        tasks, rollouts = [task for task, _ in ended], [run for _, runs in ended for run in runs]
        groups = [rewarded(runs, self.weights) for _, runs in ended]
        if not any(groups):
            first = rollouts[0]
            cause = first.score.absent if first.score else first.error
            raise TracegymError(f"No rollout of step {step} could be scored: {cause}")
        metrics = self._describe(rollouts, groups)
        solves = [[rollout.solved for rollout, _ in group] for group in groups]
        if self.teacher:
            stalled = [task for task, found in zip(tasks, solves, strict=True) if found and not any(found)]
            if stalled:
                self.source.settle()
            guided = guided_groups(runner, self.teacher, stalled, self.weights, self.settings, step)
            metrics["guided_groups"] = float(len(guided))
            groups += guided
        metrics["rollout_seconds"] = time.monotonic() - started
        budget = runner.limits.max_turns * runner.limits.max_tokens
        if overlapping:
            groups, metrics["too_old"] = without_calls_before(self.oldest, groups)
        version = self.policy.sampler.policy_version
        if learnt := update(self.policy, optimiser, groups, self.settings, budget, overlapping=overlapping):
            self.oldest = version
        self.source.consider(time.monotonic() - started)
        summary = f"solved {metrics['solve_rate']:.0%}, mixed groups {metrics['mixed_groups']:.0%}"
        return Round(metrics | learnt, list(zip(tasks, solves, strict=True)), summary)

    def settle(self) -> None:
        self.source.settle()

    def can_go_on(self) -> bool:
        return True

    def symptoms(self, history: health.History, ended: bool) -> Iterator[tuple[str, str]]:
        return health.symptoms(history, ended=ended)

    def _describe(self, rollouts: Sequence[Trajectory], groups: Sequence[Group]) -> dict[str, float]:
        scored = [rollout for group in groups for rollout, _ in group]
        logprobs = [p for run in scored for call in run.steps if call.tokens for p in call.tokens.logprobs]
        metrics = solve_metrics(scored) | {
            "reward": fmean(reward for group in groups for _, reward in group),
            "mixed_groups": fmean(len({reward for _, reward in group}) > 1 for group in groups),
            "infra_errors": float(sum(rollout.status == "infra_error" for rollout in rollouts)),
            "left_out": float(len(rollouts) - len(scored)),
            # Tokens are drawn from the very distribution that gave their log-probabilities.
            "entropy": -fmean(logprobs) if logprobs else 0.0,
        }
        for name in self.weights:
            metrics[f"reward/{name}"] = fmean(run.score.components[name] for run in scored if run.score)
        return metrics
