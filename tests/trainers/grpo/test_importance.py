"""GRPO's gradient when another engine has sampled."""

import pytest
import torch

from tests import tiny
from tracegym.core.settings import GRPOSettings
from tracegym.trainers.grpo.health import symptoms
from tracegym.trainers.grpo.loss import backward
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import Example, Tree

PROMPT, REPLY = [5, 6, 7], [8, 9, 10, 11]
#: How much likelier the trainer finds each token than the sampler did. Three are outside the clipping range.
RATIOS = torch.tensor([0.5, 1.0, 1.5, 4.0])
SETTINGS = GRPOSettings(lora_rank=0)


def served():
    policy, (plain, _) = Policy(tiny.model(), SETTINGS), tiny.network()
    policy.publish = lambda: None
    logprobs = tiny.one_by_one(plain, PROMPT, REPLY)
    tree = Tree([Example(PROMPT, REPLY, 0.25, 1.0, (logprobs - RATIOS.log()).tolist())])
    return policy, tree, plain, logprobs


def test_each_token_is_weighed_by_its_truncated_ratio_and_the_gap_is_logged():
    policy, tree, plain, logprobs = served()
    metrics = backward(policy, [tree], SETTINGS)
    (-0.25 * torch.tensor([0.5, 1.0, 1.5, 2.0]) * logprobs).sum().backward()
    assert tiny.relative_error(tiny.gradient(policy.network), tiny.gradient(plain)) < 1e-4
    assert metrics["sampler_gap"] == pytest.approx(RATIOS.log().abs().mean().item(), abs=1e-4)
    assert (metrics["capped"], metrics["clipped"]) == (0.25, 0)


def test_a_second_update_is_clipped_against_the_weights_that_sampled():
    policy, tree, _, _ = served()
    optimiser = policy.optimiser()
    optimiser.param_groups[0]["lr"] = 0.02
    first = backward(policy, [tree], SETTINGS)
    policy.step(optimiser)
    second = backward(policy, [tree], SETTINGS)
    assert second["clipped"] == 1
    assert second["sampler_gap"] == pytest.approx(first["sampler_gap"])


@pytest.mark.parametrize(("gap", "warned"), [(0.02, []), (0.5, ["sampler_gap"])])
def test_a_wide_gap_is_warned_of(gap, warned):
    step = {
        "solve_rate": 0.5,
        "mixed_groups": 1,
        "entropy": 1,
        "truncated": 0,
        "reward": 1,
        "sampler_gap": gap,
    }
    assert [name for name, _ in symptoms([step] * 3)] == warned
