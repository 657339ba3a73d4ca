"""Each fast path against the plain one."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from peft import get_peft_model

from tests import tiny
from tests.core.chat.families import TASK
from tests.trainers.test_trees import both_gradients, rollouts
from tracegym.core.settings import SFTSettings
from tracegym.engine import linear
from tracegym.engine.linear import cpu_has_bf16, product
from tracegym.engine.sampler.folding import for_sampling
from tracegym.engine.sampler.model import HFModel
from tracegym.trainers.network import head
from tracegym.trainers.network.budget import TreeBudget
from tracegym.trainers.policy import Policy, per_token
from tracegym.trainers.trees import Example

NEEDS_BF16 = pytest.mark.skipif(not cpu_has_bf16(), reason="needs a processor with bf16")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_logits_in_chunks_give_the_same_gradient(lora_rank, monkeypatch):
    monkeypatch.setattr(head, "_CPU_ROWS", 7)
    assert tiny.relative_error(*both_gradients("llama", "cpu", rollouts("rewritten"), lora_rank)) < 1e-4


@pytest.mark.parametrize("wide", [False, True])
def test_both_libraries_of_products_give_the_same_gradient(wide, monkeypatch):
    monkeypatch.setattr(linear, "_wide", lambda: wide)
    monkeypatch.setattr(linear, "_on_intel", lambda: False)
    assert tiny.relative_error(*both_gradients("qwen2", "cpu", rollouts("rewritten"), 4)) < 1e-4


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("rows", [3, 400])
def test_the_samplers_layers_give_the_trainers_outputs_for_few_rows_and_many(rows, lora_rank, monkeypatch):
    monkeypatch.setattr(linear, "_wide", lambda: False)
    network = Policy(tiny.model("qwen2"), SFTSettings(lora_rank=lora_rank)).network
    tiny.nudge(network, 0.1)
    inputs = torch.randn(1, rows, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        found, expected = (
            each.model.layers[0].self_attn.q_proj(inputs)
            for each in (for_sampling(network, torch.float32), network)
        )
    assert tiny.relative_error(found, expected) < 1e-5


def test_logits_are_computed_only_where_there_is_a_loss_and_a_chunk_at_a_time(monkeypatch):
    monkeypatch.setattr(head, "_CPU_ROWS", 7)
    policy, rows = Policy(tiny.model("qwen2"), SFTSettings(lora_rank=0)), []
    policy.network.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    [tree] = policy.pack(rollouts("appended", system=200))
    policy.logprobs(tree)
    assert max(rows) <= 7 < sum(rows) == len(set(tree.sources)) < len(tree.trie) / 2


def test_a_long_shared_prompt_is_not_computed_again_for_each_branch():
    policy = Policy(HFModel(*tiny.network(num_hidden_layers=12), name="hf:deep"), SFTSettings())
    policy.budget = replace(policy.budget, most=400)
    [tree] = policy.pack(rollouts("appended", count=8, system=500))
    passes = []
    for layer in policy.network.model.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: passes.append(1))
    policy.logprobs(tree).sum().backward()
    assert 12 < len(passes) < 24  # only the layers that do not fit run twice


def test_more_than_the_usual_memory_is_taken_only_behind_a_long_prompt():
    policy = Policy(tiny.model(), SFTSettings())
    policy.budget = TreeBudget(most=4000, usual=500)

    def sizes(prompt):
        trees = policy.pack([Example([1] * prompt + [2 + at] * 100, [0]) for at in range(16)])
        return [len(tree.trie) for tree in trees]

    assert sizes(20) == [420] * 4
    assert sizes(1500) == [3100]


def test_on_cpu_the_reference_of_full_weights_has_logits_in_fp32():
    policy, types = Policy(tiny.model(), SFTSettings(lora_rank=0), torch.bfloat16), set()
    policy.network.lm_head.register_forward_hook(lambda _, __, logits: types.add(logits.dtype))
    policy.fix_reference()  # the copy has the hook too
    policy.reference_logprobs(policy.pack(rollouts("appended"))[0], 1.0)
    assert types == {torch.float32}


def test_in_bf16_a_new_lora_gives_exactly_its_references_logprobs():
    policy = Policy(tiny.model(), SFTSettings(lora_rank=4), torch.bfloat16)
    [tree] = policy.pack(rollouts("appended"))
    assert torch.equal(policy.logprobs(tree, 0.7), policy.reference_logprobs(tree, 0.7))


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("bias", [False, True])
def test_a_frozen_head_in_bf16_does_not_round_large_logits(bias, device):
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(16, 50, bias=bias).requires_grad_(False), torch.randn(200, 16)
    layer.weight[:, 0], hidden[:, 0] = 1, 100  # where bf16 has steps of a half
    layer, hidden = layer.to(device, torch.bfloat16), hidden.to(device, torch.bfloat16).requires_grad_()
    rows, tokens = torch.arange(300, device=device) % 200, torch.randint(50, [300], device=device)
    targets = head.Targets(rows, tokens, [None] * 200, 0.7)
    found = head.chunked_logprobs(hidden, layer, targets, frozen=True)
    expected = targets.pick(layer.float()(hidden.float()))
    assert (found - expected).abs().max() < 0.03
    slopes = (torch.autograd.grad(each.sum(), hidden)[0].float() for each in (found, expected))
    assert tiny.relative_error(*slopes) < 0.02


def gradient_of(policy, tree):
    policy.network.zero_grad()
    logprobs = policy.logprobs(tree)
    (logprobs * per_token(tree, "weight", logprobs)).sum().backward()
    return tiny.gradient(policy.network)


@NEEDS_BF16
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen3_5"])
def test_bf16_on_cpu_stays_close_to_fp32(architecture, lora_rank, tmp_path):
    folder, gradients = tiny.saved(tmp_path, architecture), []
    for precision in ("auto", "fp32"):
        policy = Policy.load(folder, SFTSettings(precision=precision, lora_rank=lora_rank))
        tiny.nudge(policy.network)
        gradients.append(gradient_of(policy, policy.pack(rollouts("appended"))[0]))
        [step] = tiny.ask(policy.model, [TASK], temperature=1.0, max_tokens=20)
        [tree] = policy.pack([Example(step.tokens.prompt, step.tokens.completion)])
        assert policy.logprobs(tree).tolist() == pytest.approx(step.tokens.logprobs, abs=0.1)
    # How far bf16 strays depends on the architecture and the processor, so the bound is plain autocast's.
    plain, _ = tiny.network(architecture)
    if lora_rank:
        get_peft_model(plain, policy.lora.peft_config["default"])
    plain.eval().load_state_dict(policy.network.state_dict())
    for each in policy.pack(rollouts("appended"))[0].examples:
        with torch.autocast("cpu"):
            logprobs = tiny.one_by_one(plain, each.prompt, each.completion)
        (each.weight * logprobs.float().sum()).backward()
    usual = tiny.relative_error(tiny.gradient(plain), gradients[1])
    assert 1e-4 < tiny.relative_error(*gradients) < 2 * usual < 0.5


@NEEDS_BF16
def test_folding_into_bf16_keeps_an_update_that_is_below_its_last_bit():
    policy = Policy(HFModel(*tiny.network(intermediate_size=2048), name="hf:wide"), SFTSettings())
    layer, inputs = policy.network.model.layers[0].mlp.up_proj, torch.eye(32)
    with torch.no_grad():
        layer.weight.fill_(1.0)
        layer.lora_A["default"].weight.fill_(1e-3 / 32)
        layer.lora_B["default"].weight.fill_(1.0)
        folded = for_sampling(policy.network, torch.bfloat16).model.layers[0].mlp.up_proj
        assert (folded(inputs).float() - 1).mean().item() == pytest.approx(1e-3, rel=0.05)


@NEEDS_BF16
@pytest.mark.parametrize("bias", [None, torch.full((96,), 4.0).bfloat16()])
def test_a_product_in_bf16_keeps_an_addend_that_is_below_its_last_bit(bias):
    """Added to a result that was already rounded, a young LoRA's share would vanish."""
    torch.manual_seed(0)
    inputs, weight = torch.rand(200, 64).bfloat16(), torch.rand(96, 64).bfloat16()
    plus = torch.full((200, 1), 0.01).bfloat16(), torch.ones(96, 1).bfloat16()
    gain = product(inputs, weight, bias, plus).float() - product(inputs, weight, bias).float()
    assert gain.mean().item() == pytest.approx(0.01, rel=0.2)


@NEEDS_BF16
def test_torch_held_to_avx2_computes_in_fp32():
    code = "from tracegym.engine.linear import cpu_has_bf16; print(cpu_has_bf16())"
    held = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=held, text=True) == "False\n"
