"""GRPO: try each task several times through the real agent, and move toward the better attempts.

`loop.run_rounds` draws the tasks of each round, and calls `_GRPO.run_round` with them. That gets the
rollouts from `rollouts`, turns them into examples with `advantages`, and follows the gradient of `loss`.
"""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from tracegym.core.checkpoint import Stage
from tracegym.core.errors import TracegymError
from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Task, Trajectory
from tracegym.rollouts.runner import Runner
from tracegym.trainers.grpo import health
from tracegym.trainers.grpo.advantages import (
    Group,
    group_examples,
    rewarded,
    scored_group,
    without_calls_before,
)
from tracegym.trainers.grpo.loss import backward
from tracegym.trainers.grpo.rollouts import Rollouts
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
    journal = journal or Journal()
    with Rollouts(policy, runner, settings) as rollouts:
        method = _GRPO(policy, weights, settings, rollouts, journal)
        stage = run_rounds(method, policy, runner, settings, difficulty, journal)
    return stage.model_copy(update={"data": stage.data | {"rewards": dict(weights)}})


@dataclass
class _GRPO:
    policy: Policy
    weights: Mapping[str, float]
    settings: GRPOSettings
    rollouts: Rollouts
    journal: Journal
    #: The sampler's version before the last update. What it sampled before that is too old to learn from.
    oldest_version: int = 0
    name = "grpo"
    title = "GRPO"

    @property
    def lookahead(self) -> int:
        return int(self.rollouts.overlapping)

    def run_round(
        self, runner: Runner, optimiser: torch.optim.Optimizer, tasks: list[Task], step: int
    ) -> Round:
        started, overlapping = time.monotonic(), self.rollouts.overlapping
        runner = replace(runner, tags={"stage": "rollout", "step": str(step)})

        # With overlap, the groups that end first may be of other tasks than those that are started.
        ended = self.rollouts.take(runner, tasks, step)
        groups = [rewarded(runs, self.weights) for _, runs in ended]
        metrics = self._metrics([run for _, runs in ended for run in runs], groups, step)
        outcomes = [
            (task, [run.solved for run, _ in group]) for (task, _), group in zip(ended, groups, strict=True)
        ]
        metrics["rollout_seconds"] = time.monotonic() - started

        if overlapping:
            groups, metrics["too_old"] = without_calls_before(self.oldest_version, groups)
        version, max_length = (
            self.policy.sampler.policy_version,
            runner.limits.max_turns * runner.limits.max_tokens,
        )
        if learnt := update(
            self.policy, optimiser, groups, self.settings, max_length, overlapping=overlapping
        ):
            self.oldest_version = version
        scored = [
            scored_group(group, self.settings, runs) for group, (_, runs) in zip(groups, ended, strict=True)
        ]
        if self.settings.advantages == "tree":
            steps = (each for group in scored for member in group.members for each in member.steps)
            metrics["forks"] = float(sum(len(each) for each in steps if isinstance(each, list)))
        self.journal.report_groups(step, scored)
        self.rollouts.consider(time.monotonic() - started)
        summary = f"solved {metrics['solve_rate']:.0%}, mixed groups {metrics['mixed_groups']:.0%}"
        return Round(metrics | learnt, outcomes, summary)

    def settle(self) -> None:
        self.rollouts.settle()

    def can_go_on(self) -> bool:
        return True

    def symptoms(self, history: health.History, ended: bool) -> Iterator[tuple[str, str]]:
        return health.symptoms(history, ended=ended)

    def _metrics(
        self, rollouts: Sequence[Trajectory], groups: Sequence[Group], step: int
    ) -> dict[str, float]:
        if not any(groups):
            first = rollouts[0]
            cause = first.score.absent if first.score else first.error
            raise TracegymError(f"No rollout of step {step} could be scored: {cause}")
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


def update(
    policy: Policy,
    optimiser: torch.optim.Optimizer,
    groups: Sequence[Group],
    settings: GRPOSettings,
    max_length: int,
    *,
    overlapping: bool = False,
) -> dict[str, float]:
    """From scored groups to new weights. There are no metrics if the groups have nothing to teach.

    With `overlapping`, episodes go on meanwhile, and these may have been sampled from earlier weights.
    """
    metrics = dict[str, float]()
    if trees := policy.pack(group_examples(groups, settings, max_length)):
        with policy.learning(sampling=overlapping):
            for _ in range(settings.updates_per_step):
                metrics |= backward(policy, trees, settings, stale=overlapping)
                metrics["grad_norm"] = policy.step(optimiser)
    return metrics
