"""Tree advantages, on made-up token ids."""

import random

import pytest
import torch

from tests import tiny
from tracegym import Message, Step, Trajectory
from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Tokens
from tracegym.trainers.grpo.advantages import group_examples, scored_group
from tracegym.trainers.grpo.loss import backward
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import Example

TREE = GRPOSettings(advantages="tree", scale_rewards=False, lora_rank=0)


def rollout(reward, *replies, first=1, result=9):
    """Each reply is followed by one token of a tool's result."""
    steps, prompt = [], [first]
    for reply in replies:
        tokens = Tokens(prompt=prompt, completion=reply, logprobs=[-1.0] * len(reply))
        steps.append(Step(messages=[], output=Message(role="assistant", content=""), tokens=tokens))
        prompt = [*prompt, *reply, result]
    return Trajectory(id=str((replies, first, result)), steps=steps), reward


def forks(*group):
    return [each.steps for each in scored_group(list(group), TREE).members]


BRANCHING = [
    rollout(1, [2, 3, 4], [5, 6, 4], [7]),
    rollout(0, [2, 3, 4], [5, 7, 4], [8, 8]),
    rollout(0, [2, 8, 4], [5, 6, 4]),
    rollout(0, [2, 8, 4], [6]),
]


def test_a_token_is_credited_against_those_who_had_the_same_context():
    assert forks(*BRANCHING) == [
        [[(1, 0.25)], [(1, 0.5)], []],
        [[(1, 0.25)], [(1, -0.5)], []],
        [[(1, -0.25)], []],
        [[(1, -0.25)], []],
    ]


def test_what_the_environment_decided_is_nobodys_credit():
    assert forks(rollout(1, [2], [3], result=8), rollout(0, [2], [4])) == [[[], []], [[], []]]
    assert forks(rollout(1, [2], first=3), rollout(0, [4])) == [[[]], [[]]]


def test_a_step_that_was_not_sampled_has_no_forks():
    run, reward = rollout(1, [2], [3])
    run = run.model_copy(update={"steps": [run.steps[0].model_copy(update={"tokens": None}), run.steps[1]]})
    assert forks((run, reward), rollout(0, [2], [4]))[0] == [None, [(0, 0.5)]]


@pytest.mark.parametrize("seed", range(20))
def test_a_rollouts_forks_add_up_to_its_advantage_in_the_group(seed):
    source = random.Random(seed)
    plays = {tuple(source.choices([2, 3], k=4)) for _ in range(8)}
    group = [rollout(source.random(), [*each[:2]], [*each[2:]]) for each in sorted(plays)]
    for member in scored_group(group, GRPOSettings(advantages="tree")).members:
        assert sum(value for step in member.steps for _, value in step) == pytest.approx(member.advantage)


def test_nothing_after_the_last_fork_is_computed_and_the_gradient_is_that_of_the_forks():
    policy = Policy(tiny.model(), TREE)
    examples = group_examples([BRANCHING], TREE, 10)
    for each in examples:  # as if these weights had sampled them
        [tree] = policy.pack([each])
        each.old_logprobs[:] = policy.logprobs(tree).tolist()
    assert backward(policy, policy.pack(examples), TREE)["tree_tokens"] == len([1, 2, 3, 4, 9, 5])

    reference = Policy(tiny.model(), TREE)
    for context, token, credit in [
        ([1, 2], 3, 0.5),
        ([1, 2], 8, -0.5),
        ([1, 2, 3, 4, 9, 5], 6, 0.5),
        ([1, 2, 3, 4, 9, 5], 7, -0.5),
    ]:
        [tree] = reference.pack([Example(context, [token])])
        (-credit / 25 * reference.logprobs(tree)).sum().backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (policy, reference))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_a_kl_term_still_covers_every_token():
    examples = group_examples([BRANCHING], GRPOSettings(advantages="tree", beta=0.1), 10)
    assert [each.completion for each in examples] == [
        step.tokens.completion for run, _ in BRANCHING for step in run.steps
    ]
    assert [bool(value) for value in examples[0].advantage] == [False, True, False]
