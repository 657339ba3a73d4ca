"""GRPO's loss and its gradient, a tree at a time."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tracegym.core.settings import GRPOSettings
from tracegym.trainers.policy import Policy, check_finite, per_token
from tracegym.trainers.trees import Tree

#: Stands for -inf: a server's grammar may let a token through that ours does not.
_IMPOSSIBLE = -80.0


def backward(
    policy: Policy, trees: Sequence[Tree], settings: GRPOSettings, *, stale: bool = False
) -> dict[str, float]:
    """Add the gradient of the loss to the policy's parameters, and return the metrics.

    loss = Σ over tokens of weight · (importance weight · clipped loss + beta · KL penalty).
    The importance weight is 1, unless a server sampled the tokens or they may be `stale`: of earlier weights.
    """
    work = partial(_tree_backward, settings=settings, off_policy=stale or policy.publish is not None)
    metrics = defaultdict[str, float](float, loss=0.0)
    targets = sum(len(tree.targets) for tree in trees)
    for tree, result in zip(trees, policy.gradient(trees, work), strict=True):
        tree.proximal_logprobs = result.proximal_logprobs
        for name, total in result.sums.items():
            metrics[name] += total / targets
        metrics["loss"] += result.loss
        metrics["ratio_error"] = max(metrics["ratio_error"], result.ratio_error)
        metrics["tree_tokens"] += len(tree.trie)
    check_finite(metrics["loss"])
    return dict(metrics)


class _TreeResult(NamedTuple):
    """Plain values, since the tree may have been computed in another process."""

    loss: float
    ratio_error: float
    #: Of each metric, over the tree's targets.
    sums: dict[str, float]
    proximal_logprobs: list[float] | None


def _tree_backward(policy: Policy, tree: Tree, settings: GRPOSettings, off_policy: bool) -> _TreeResult:
    # First, since switching LoRA off and on would upset a graph that waits for its backward pass.
    reference = policy.reference_logprobs(tree, settings.temperature) if settings.beta else None
    logprobs = policy.logprobs(tree, settings.temperature)
    old = per_token(tree, "old_logprobs", logprobs)
    advantage, importance, sums = per_token(tree, "advantage", logprobs), torch.ones_like(old), {}
    if off_policy:
        # Another engine's numbers differ from ours, and so do those of earlier weights. That is no part of
        # this update, so clipping starts from our own, and the difference weighs the token.
        logprobs, sampled, proximal = logprobs.clamp(min=_IMPOSSIBLE), old, tree.proximal_logprobs
        old = logprobs.detach() if proximal is None else logprobs.new_tensor(proximal)
        importance = importance_weights(old, sampled, settings.importance_cap)
        sums = {"sampler_gap": (old - sampled).abs(), "capped": importance == settings.importance_cap}
    token_loss = importance * clipped_loss(logprobs, old, advantage, settings.epsilon, settings.epsilon_high)
    if reference is not None:
        sums["kl"] = kl_penalty(logprobs, old, reference.clamp(min=_IMPOSSIBLE))
        token_loss = token_loss + settings.beta * sums["kl"]
    loss = (token_loss * per_token(tree, "weight", logprobs)).sum()
    loss.backward()
    ratio = (logprobs.detach() - old).exp()
    low, high = ratio < 1 - settings.epsilon, ratio > 1 + settings.epsilon_high
    sums["clipped"] = (low & (advantage < 0)) | (high & (advantage > 0))
    return _TreeResult(
        loss.item(),
        (ratio - 1).abs().max().item(),
        {name: each.sum().item() for name, each in sums.items()},
        old.tolist() if off_policy else None,
    )


def clipped_loss(logprobs: Tensor, old: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
    """For each token, -min(r·A, clip(r, 1 - low, 1 + high)·A), with r = exp(logprob - old)."""
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def importance_weights(trainer: Tensor, sampler: Tensor, cap: float) -> Tensor:
    """For each token, min(exp(trainer - sampler), cap). Both are log-probabilities under the same weights."""
    return (trainer - sampler).exp().clamp(max=cap)


def kl_penalty(logprobs: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    """For each token, r·(exp(d) - d - 1), with d = reference - logprob. The ratio r unbiases the gradient."""
    gap = reference - logprobs
    return (logprobs - old).exp() * (gap.exp() - gap - 1)
