"""From scored rollouts to GRPO's gradient."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tracegym.core.errors import TracegymError
from tracegym.core.training import GRPOSettings
from tracegym.core.trajectory import Trajectory
from tracegym.trainers import losses
from tracegym.trainers.policy import Policy, per_token
from tracegym.trainers.trees import Example, Tree

#: The rollouts of one task, each with its total reward.
Group = list[tuple[Trajectory, float]]


def rewarded(rollouts: Sequence[Trajectory], weights: Mapping[str, float]) -> Group:
    """The rollouts that have every reward. One that has not is left out: it is not a zero."""
    return [
        (rollout, sum(weight * rollout.score.components[name] for name, weight in weights.items()))
        for rollout in rollouts
        if rollout.score is not None and not rollout.score.absent
    ]


def group_examples(groups: Sequence[Group], settings: GRPOSettings, budget: int) -> list[Example]:
    """Each step's sampled ids, with its rollout's advantage and weight.

    Without a KL term a zero advantage gives no gradient, so it is skipped, but still counts in the weights.
    """
    sampled, advantages = [], []
    for group in groups:
        sampled += [[(step, step.tokens) for step in rollout.steps if step.tokens] for rollout, _ in group]
        advantages += losses.advantages([reward for _, reward in group], scale=settings.scale_rewards)
    lengths = [sum(len(tokens.completion) for _, tokens in steps) for steps in sampled]
    weights = losses.token_weights(settings.loss_type, lengths, budget)
    return [
        Example(tokens.prompt, tokens.completion, weight, advantage, tokens.logprobs, step)
        for steps, weight, advantage in zip(sampled, weights, advantages, strict=True)
        if advantage or settings.beta
        for step, tokens in steps
    ]


def backward(policy: Policy, trees: Sequence[Tree], settings: GRPOSettings) -> dict[str, float]:
    """Add the gradient of the loss to the policy's parameters, a tree at a time."""
    metrics = defaultdict[str, float](float, loss=0.0)
    targets = sum(len(tree.targets) for tree in trees)
    for tree in trees:
        # First, since switching LoRA off and on would upset a graph that waits for its backward pass.
        reference = policy.reference_logprobs(tree, settings.temperature) if settings.beta else None
        logprobs = policy.logprobs(tree, settings.temperature)
        old = logprobs.new_tensor([each for example in tree.examples for each in example.old_logprobs])
        advantage = per_token(tree, "advantage", logprobs)
        token_loss = losses.clipped_loss(logprobs, old, advantage, settings.epsilon, settings.epsilon_high)
        if reference is not None:
            kl = losses.kl_penalty(logprobs, old, reference)
            token_loss = token_loss + settings.beta * kl
            metrics["kl"] += kl.sum().item() / targets
        loss = (token_loss * per_token(tree, "weight", logprobs)).sum()
        if not loss.isfinite():
            raise TracegymError("The loss is no longer finite. Lower --learning-rate.")
        loss.backward()
        ratio = (logprobs.detach() - old).exp()
        low, high = ratio < 1 - settings.epsilon, ratio > 1 + settings.epsilon_high
        metrics["loss"] += loss.item()
        metrics["clipped"] += ((low & (advantage < 0)) | (high & (advantage > 0))).sum().item() / targets
        metrics["ratio_error"] = max(metrics["ratio_error"], (ratio - 1).abs().max().item())
        metrics["tree_tokens"] += len(tree.trie)
    return dict(metrics)
