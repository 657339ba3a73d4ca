"""From scored rollouts to GRPO's gradient."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch

from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Step, Trajectory
from tracegym.trainers import losses
from tracegym.trainers.advantages import Group as Group
from tracegym.trainers.advantages import rewarded as rewarded
from tracegym.trainers.advantages import step_advantages
from tracegym.trainers.policy import Policy, per_token
from tracegym.trainers.trees import Example, Tree

#: Stands for -inf: a server's grammar may let a token through that ours does not.
_IMPOSSIBLE = -80.0


def without_calls_before(version: int, groups: Sequence[Group]) -> tuple[list[Group], float]:
    """Calls that earlier weights answered lose their tokens, and so their loss. Also gives their share."""

    def too_old(step: Step) -> bool:
        return step.tokens is not None and step.policy_version is not None and step.policy_version < version

    def recent(run: Trajectory) -> Trajectory:
        steps = [step.model_copy(update={"tokens": None}) if too_old(step) else step for step in run.steps]
        return run.model_copy(update={"steps": steps})

    calls = [too_old(step) for group in groups for run, _ in group for step in run.steps if step.tokens]
    return [[(recent(run), reward) for run, reward in group] for group in groups], fmean(calls or [0])


def group_examples(groups: Sequence[Group], settings: GRPOSettings, budget: int) -> list[Example]:
    """Each step's sampled ids, with its rollout's advantage and weight.

    Without a KL term a zero advantage gives no gradient, so it is skipped, but still counts in the weights.
    """
    sampled, advantages = [], []
    for group in groups:
        extra = step_advantages(group, scale=settings.scale_rewards)
        sampled += [
            [
                (step, step.tokens, settings.step_weight * more)
                for step, more in zip(rollout.steps, own, strict=True)
                if step.tokens
            ]
            for (rollout, _), own in zip(group, extra, strict=True)
        ]
        advantages += losses.advantages([reward for _, reward in group], scale=settings.scale_rewards)
    lengths = [sum(len(tokens.completion) for _, tokens, _ in steps) for steps in sampled]
    weights = losses.token_weights(settings.loss_type, lengths, budget)
    return [
        Example(tokens.prompt, tokens.completion, weight, advantage + more, tokens.logprobs, step)
        for steps, weight, advantage in zip(sampled, weights, advantages, strict=True)
        for step, tokens, more in steps
        if advantage + more or settings.beta
    ]


def update(
    policy: Policy,
    optimiser: torch.optim.Optimizer,
    groups: Sequence[Group],
    settings: GRPOSettings,
    budget: int,
    *,
    overlapping: bool = False,
) -> dict[str, float]:
    """With `overlapping`, episodes go on meanwhile, and these may have been sampled from earlier weights."""
    metrics = dict[str, float]()
    if trees := policy.pack(group_examples(groups, settings, budget)):
        with policy.learning(sampling=overlapping):
            for _ in range(settings.updates_per_step):
                metrics |= backward(policy, trees, settings, behind=overlapping)
                metrics["grad_norm"] = policy.step(optimiser)
    return metrics


def backward(
    policy: Policy, trees: Sequence[Tree], settings: GRPOSettings, *, behind: bool = False
) -> dict[str, float]:
    """Add the gradient of the loss to the policy's parameters, a tree at a time."""
    work = partial(_backward, settings=settings, other_sampler=behind or policy.publish is not None)
    metrics = defaultdict[str, float](float, loss=0.0)
    targets = sum(len(tree.targets) for tree in trees)
    for tree, found in zip(trees, policy.gradient(trees, work), strict=True):
        tree.before = found.before
        for name, total in found.sums.items():
            metrics[name] += total / targets
        metrics["loss"] += found.loss
        metrics["ratio_error"] = max(metrics["ratio_error"], found.ratio_error)
        metrics["tree_tokens"] += len(tree.trie)
    losses.check_finite(metrics["loss"])
    return dict(metrics)


class _Pass(NamedTuple):
    loss: float
    ratio_error: float
    #: Over the tree's targets.
    sums: dict[str, float]
    before: list[float] | None


def _backward(policy: Policy, tree: Tree, settings: GRPOSettings, other_sampler: bool) -> _Pass:
    # First, since switching LoRA off and on would upset a graph that waits for its backward pass.
    reference = policy.reference_logprobs(tree, settings.temperature) if settings.beta else None
    logprobs = policy.logprobs(tree, settings.temperature)
    old = logprobs.new_tensor([each for example in tree.examples for each in example.old_logprobs])
    advantage, correction, sums = per_token(tree, "advantage", logprobs), torch.ones_like(old), {}
    if other_sampler:
        # Another engine's numbers differ from ours, and so do those of earlier weights. That is no part of
        # this update, so clipping starts from our own, and the difference weighs the token.
        logprobs, sampled = logprobs.clamp(min=_IMPOSSIBLE), old
        old = logprobs.detach() if tree.before is None else logprobs.new_tensor(tree.before)
        correction = losses.importance_weights(old, sampled, settings.importance_cap)
        sums = {"sampler_gap": (old - sampled).abs(), "capped": correction == settings.importance_cap}
    token_loss = correction * losses.clipped_loss(
        logprobs, old, advantage, settings.epsilon, settings.epsilon_high
    )
    if reference is not None:
        sums["kl"] = losses.kl_penalty(logprobs, old, reference.clamp(min=_IMPOSSIBLE))
        token_loss = token_loss + settings.beta * sums["kl"]
    loss = (token_loss * per_token(tree, "weight", logprobs)).sum()
    loss.backward()
    ratio = (logprobs.detach() - old).exp()
    low, high = ratio < 1 - settings.epsilon, ratio > 1 + settings.epsilon_high
    sums["clipped"] = (low & (advantage < 0)) | (high & (advantage > 0))
    return _Pass(
        loss.item(),
        (ratio - 1).abs().max().item(),
        {name: each.sum().item() for name, each in sums.items()},
        old.tolist() if other_sampler else None,
    )
