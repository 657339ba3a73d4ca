import random
from dataclasses import replace

import pytest
import torch
from peft import get_peft_model

from tests import tiny
from tracegym.core.settings import SFTSettings
from tracegym.trainers.policy import Policy, per_token
from tracegym.trainers.trees import Example, pack


def rollouts(history, seed=0, count=4, system=12):
    """Rollouts behind one prompt, two of them identical. A rewritten history drops each reply's start."""
    source, examples = random.Random(seed), []
    start = [source.randrange(300) for _ in range(system)]
    for rollout in range(count):
        own, prompt = random.Random(seed * 100 + max(rollout, 1)), start
        for _ in range(3):
            reply = [5, 6, *(own.randrange(300) for _ in range(own.randrange(1, 8)))]
            examples.append(Example(prompt, reply, weight=source.uniform(-1, 1)))
            prompt = [*prompt, *(reply if history == "appended" else reply[2:]), 9, own.randrange(300)]
    return examples


def both_gradients(architecture, device, examples, lora_rank=0, tree_tokens=None):
    policy = Policy(tiny.model(architecture, device), SFTSettings(lora_rank=lora_rank))
    policy.budget = replace(policy.budget, most=tree_tokens or policy.budget.most)
    tiny.nudge(policy.network)
    plain, _ = tiny.network(architecture, device)
    if lora_rank:
        get_peft_model(plain, policy.lora.peft_config["default"])
    plain.load_state_dict(policy.network.state_dict())
    for tree in policy.pack(examples):
        logprobs = policy.logprobs(tree)
        (logprobs * per_token(tree, "weight", logprobs)).sum().backward()
    for each in examples:
        (each.weight * tiny.one_by_one(plain.eval(), each.prompt, each.completion).sum()).backward()
    return tiny.gradient(policy.network), tiny.gradient(plain)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("history", ["appended", "rewritten"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_tree_gradients_match_steps_forwarded_one_by_one(architecture, history, lora_rank, device):
    assert tiny.relative_error(*both_gradients(architecture, device, rollouts(history), lora_rank)) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
def test_sharing_out_a_long_prompts_keys_among_threads_leaves_the_gradient(architecture, monkeypatch):
    monkeypatch.setattr("tracegym.engine.tree.blocks._FEW_KEYS", 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert tiny.relative_error(*both_gradients(architecture, "cpu", rollouts("rewritten", system=41))) < 1e-4


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(("tree_tokens", "system"), [(60, 12), (8, 12), (256, 1100)])
def test_splitting_and_checkpointing_leave_the_gradient_unchanged(tree_tokens, system, device):
    examples = rollouts("rewritten", count=3, system=system)
    assert len(pack(examples, tree_tokens)) > 1
    assert tiny.relative_error(*both_gradients("llama", device, examples, 4, tree_tokens)) < 1e-4


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_only_an_architecture_that_cannot_branch_gets_one_sequence_a_row(architecture, capsys):
    trees = Policy(tiny.model(architecture), SFTSettings(lora_rank=0)).pack(rollouts("appended"))
    said = "one sequence a row" in capsys.readouterr().err
    if architecture in ("softcap", "phimoe"):
        assert said
        assert [tree.trie.depths for tree in trees] == [list(range(len(tree.trie))) for tree in trees]
    else:
        assert (said, len(trees)) == (False, 1)


def test_an_appended_history_collapses_into_one_path():
    examples = rollouts("appended", count=1)
    [tree] = pack(examples, 10)
    assert tree.trie.tokens == examples[-1].inputs


def test_identical_rollouts_share_nodes_but_not_loss_rows():
    [tree] = pack([Example([1, 2], [3, 4], advantage=1), Example([1, 2], [3, 4], advantage=-1)], 100)
    assert (tree.trie.tokens, tree.sources, tree.targets) == ([1, 2, 3], [1, 2, 1, 2], [3, 4, 3, 4])
    assert per_token(tree, "advantage", torch.zeros(1)).tolist() == [1, 1, -1, -1]


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_every_example_once_and_within_the_budget(seed):
    examples = rollouts(random.Random(seed).choice(["appended", "rewritten"]), seed, count=6)
    trees = pack(examples, 20 + 5 * seed)
    assert sorted(id(each) for tree in trees for each in tree.examples) == sorted(map(id, examples))
    for tree in trees:
        assert len(tree.trie) <= 20 + 5 * seed or tree.trie.depths[-1] == len(tree.trie) - 1


def test_a_path_past_the_budget_is_recomputed_in_the_backward_pass_without_dropout():
    policy, passes = Policy(tiny.model("gpt2"), SFTSettings(lora_rank=0)), []
    [tree] = policy.pack(rollouts("appended", count=1))
    expected = policy.logprobs(tree)
    policy.network.transformer.h[0].ln_1.register_forward_hook(lambda *_: passes.append(1))
    policy.budget = replace(policy.budget, most=8)
    found = policy.logprobs(tree)
    found.sum().backward()
    assert torch.allclose(found, expected)
    assert len(passes) == 2
