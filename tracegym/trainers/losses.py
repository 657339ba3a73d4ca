"""The losses, and the gradient of the one that SFT and DAgger share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tracegym.core.errors import TracegymError
from tracegym.trainers.advantages import advantages as advantages
from tracegym.trainers.policy import Policy, per_token
from tracegym.trainers.trees import Example, Tree


def token_weights(loss_type: str, lengths: Sequence[int], budget: int) -> list[float]:
    """The weight of each token of each of N rollouts, given how many tokens each sampled in all its steps.

    grpo: 1 / (N · length);  dr_grpo: 1 / (N · budget);  dapo: 1 / Σ lengths.
    """
    count = len(lengths)
    if loss_type == "grpo":
        return [1 / (count * max(length, 1)) for length in lengths]
    return [1 / max(count * budget if loss_type == "dr_grpo" else sum(lengths), 1)] * count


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


def check_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise TracegymError("The loss is no longer finite. Lower --learning-rate.")


def trees_to_imitate(policy: Policy, runs: Iterable[Sequence[Example]]) -> list[Tree]:
    """TRL's count of a batch's tokens is wrong for a tree, so the denominator is fixed here."""
    examples = [example for run in runs for example in run]
    weight = 1 / max(sum(len(example.completion) for example in examples), 1)
    return policy.pack([replace(example, weight=weight) for example in examples])


def imitation_loss(policy: Policy, tree: Tree) -> Tensor:
    logprobs = policy.logprobs(tree)
    return -(logprobs * per_token(tree, "weight", logprobs)).sum()


def imitate(policy: Policy, trees: Sequence[Tree]) -> float:
    """Add the gradient of the batch's loss to the policy's parameters, and return the loss."""
    check_finite(loss := sum(policy.gradient(trees, _backward)))
    return loss


def _backward(policy: Policy, tree: Tree) -> float:
    torch.autograd.backward(loss := imitation_loss(policy, tree))
    return loss.item()
