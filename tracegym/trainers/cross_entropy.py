"""The loss that SFT and DAgger share: the mean cross-entropy of a batch's reply tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tracegym.trainers.policy import Policy, check_finite, per_token
from tracegym.trainers.trees import Example, Tree


def pack_batch(policy: Policy, runs: Iterable[Sequence[Example]]) -> list[Tree]:
    """TRL's count of a batch's tokens is wrong for a tree, so the denominator is fixed here."""
    examples = [example for run in runs for example in run]
    weight = 1 / max(sum(len(example.completion) for example in examples), 1)
    return policy.pack([replace(example, weight=weight) for example in examples])


def cross_entropy(policy: Policy, tree: Tree) -> Tensor:
    logprobs = policy.logprobs(tree)
    return -(logprobs * per_token(tree, "weight", logprobs)).sum()


def backward(policy: Policy, trees: Sequence[Tree]) -> float:
    """Add the gradient of the batch's loss to the policy's parameters, and return the loss."""
    check_finite(loss := sum(policy.gradient(trees, _tree_backward)))
    return loss


def _tree_backward(policy: Policy, tree: Tree) -> float:
    torch.autograd.backward(loss := cross_entropy(policy, tree))
    return loss.item()
