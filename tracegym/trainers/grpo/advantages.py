"""From groups of scored rollouts to GRPO's examples, each with its advantage and weight."""

import statistics
from collections.abc import Mapping, Sequence

from tracegym.core.groups import Forks, Member, ScoredGroup
from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Step, Trajectory
from tracegym.trainers.grpo.forks import forks_of
from tracegym.trainers.trees import Example

#: The rollouts of one task, each with its total reward.
Group = list[tuple[Trajectory, float]]


def rewarded(rollouts: Sequence[Trajectory], weights: Mapping[str, float]) -> Group:
    """The rollouts that have every reward. One that has not is left out: it is not a zero."""
    return [
        (rollout, sum(weight * rollout.score.components[name] for name, weight in weights.items()))
        for rollout in rollouts
        if rollout.score is not None and not rollout.score.absent
    ]


def group_examples(groups: Sequence[Group], settings: GRPOSettings, max_length: int) -> list[Example]:
    """An example of each step's sampled ids. `max_length` is the most tokens that a rollout may sample.

    Without a KL term a zero advantage gives no gradient. So a step is skipped, or cut after its last fork,
    but still counts whole in the weights.
    """
    rollouts = [rollout for group in groups for rollout, _ in group]
    lengths = [sum(len(step.tokens.completion) for step in each.steps if step.tokens) for each in rollouts]
    weights = token_weights(settings.loss_type, lengths, max_length)
    members = [each for group in groups for each in scored_group(group, settings).members]
    return [
        _example(step, advantage, weight, whole=settings.beta > 0)
        for rollout, weight, member in zip(rollouts, weights, members, strict=True)
        for step, advantage in zip(rollout.steps, member.steps, strict=True)
        if advantage is not None and (advantage or settings.beta)
    ]


def _example(step: Step, advantage: float | Forks, weight: float, *, whole: bool) -> Example:
    tokens = step.tokens
    assert tokens is not None
    if not isinstance(advantage, list):
        return Example(tokens.prompt, tokens.completion, weight, advantage, tokens.logprobs, step)
    forks = dict(advantage)
    end = len(tokens.completion) if whole else max(forks) + 1
    each = [forks.get(at, 0.0) for at in range(end)]
    return Example(tokens.prompt, tokens.completion[:end], weight, each, tokens.logprobs[:end], step)


def scored_group(group: Group, settings: GRPOSettings, tried: Sequence[Trajectory] = ()) -> ScoredGroup:
    """`tried` are the task's rollouts with those that `rewarded` left out, which are then listed too."""
    rewards, members = [reward for _, reward in group], []
    mean, mixed = statistics.fmean(rewards or [0]), len(set(rewards)) > 1
    unit = _unit(rewards, scale=settings.scale_rewards)
    forks = forks_of(group, unit) if settings.advantages == "tree" else None
    for at, (run, reward) in enumerate(group):
        advantage = (reward - mean) / unit if mixed else 0.0
        steps = forks[at] if forks else [advantage if step.tokens else None for step in run.steps]
        members.append(
            Member(id=run.id, outcome=_outcome(run), reward=reward, advantage=advantage, steps=[*steps])
        )
    by_id = {each.id: each for each in members}
    return ScoredGroup(
        members=[by_id.get(run.id) or Member(id=run.id, outcome=_outcome(run)) for run in tried] or members,
        mean=mean if rewards else None,
        deviation=statistics.stdev(rewards) if len(rewards) > 1 else None,
    )


def _outcome(run: Trajectory) -> float | None:
    return run.score.outcome if run.score else None


def _unit(rewards: Sequence[float], *, scale: bool) -> float:
    """What a difference in reward is divided by to give an advantage."""
    return statistics.stdev(rewards) + 1e-4 if scale and len(rewards) > 1 else 1.0


def token_weights(loss_type: str, lengths: Sequence[int], max_length: int) -> list[float]:
    """The weight of each token of each of N rollouts, given how many tokens each sampled in all its steps.

    grpo: 1 / (N · length);  dr_grpo: 1 / (N · max_length);  dapo: 1 / Σ lengths.
    """
    count = len(lengths)
    if loss_type == "grpo":
        return [1 / (count * max(length, 1)) for length in lengths]
    return [1 / max(count * max_length if loss_type == "dr_grpo" else sum(lengths), 1)] * count


def without_calls_before(version: int, groups: Sequence[Group]) -> tuple[list[Group], float]:
    """Calls that earlier weights answered lose their tokens, and so their loss. Also gives their share."""

    def too_old(step: Step) -> bool:
        return step.tokens is not None and step.policy_version is not None and step.policy_version < version

    def recent(run: Trajectory) -> Trajectory:
        steps = [step.model_copy(update={"tokens": None}) if too_old(step) else step for step in run.steps]
        return run.model_copy(update={"steps": steps})

    calls = [too_old(step) for group in groups for run, _ in group for step in run.steps if step.tokens]
    return [[(recent(run), reward) for run, reward in group] for group in groups], statistics.fmean(
        calls or [0]
    )
