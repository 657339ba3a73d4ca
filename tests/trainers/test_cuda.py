"""What only a GPU takes: bf16 weights, its attention kernels, and its own ways of going wrong."""

import subprocess
import sys

import pytest
import torch

import tracegym
from tests import tiny
from tests.core.chat.families import user
from tests.engine.test_tree import forest
from tests.trainers.test_fast_paths import gradient_of
from tracegym.core.settings import SFTSettings
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import Example, Tree

pytestmark = tiny.NEEDS_CUDA
#: Smaller weights than the other tests', whose outputs bf16 would scramble.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}


def trained(folder, **settings):
    policy = Policy.load(folder, SFTSettings(**settings))
    with policy.model.updating():
        tiny.nudge(policy.network, 0.02 if policy.lora else 0)
    return policy


@pytest.mark.parametrize("lora_rank", [0, 16])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "sliding", "qwen3_5", "gemma4"])
def test_bf16_with_the_fast_kernels_stays_close_to_fp32(architecture, lora_rank, tmp_path):
    folder, tree = tiny.saved(tmp_path, architecture, **SIZES), forest(0)
    fast, exact = (trained(folder, precision=each, lora_rank=lora_rank) for each in ("auto", "fp32"))
    assert (fast.kernel, exact.kernel) == ("cudnn", "blocks")
    expected = gradient_of(exact, tree)
    for tree.kept_tokens in (None, 1):  # the second time, every layer is computed again
        assert tiny.relative_error(gradient_of(fast, tree), expected) < 0.08


@pytest.mark.parametrize("qlora", [False, True])
@pytest.mark.parametrize("architecture", ["qwen3", "sliding", "qwen3_5", "softcap"])
def test_after_sampling_in_bf16_the_trainer_agrees_and_every_weight_has_a_gradient(
    architecture, qlora, tmp_path
):
    policy = trained(tiny.saved(tmp_path, architecture, **SIZES), qlora=qlora)
    conversations = [[user(text)] for text in ("a b " * 600, "c d " * 700, "e") for _ in range(3)]
    steps = tiny.ask(policy.model, conversations, temperature=1.0, max_tokens=30)
    for step in steps[::2]:
        found = policy.logprobs(Tree([Example(step.tokens.prompt, step.tokens.completion)]))
        assert found.tolist() == pytest.approx(step.tokens.logprobs, abs=0.06)
        found.sum().backward()
    assert all(each.grad.any() for each in policy.parameters())


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_training_asks_no_hub_for_kernels(tmp_path):
    tracegym.collect(tiny.Coin, "expert", store=tmp_path / "traces.db", tasks=2)
    run(f"""
import os, sys
os.environ.pop("HF_HUB_OFFLINE", None)
sys.addaudithook(lambda event, _: event in ("socket.getaddrinfo", "socket.connect") and os._exit(3))
import tracegym
base, store = {tiny.saved(tmp_path / "base", "qwen3")!r}, {str(tmp_path / "traces.db")!r}
for qlora in (False, True):
    tracegym.train_sft(base, store=store, out=f"{{base}}-{{qlora}}", qlora=qlora)
""")


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
def test_a_deterministic_gradient_repeats_to_the_bit(architecture, tmp_path):
    run(f"""
import torch
from tests.trainers.test_cuda import forest, gradient_of, tiny, trained, user
policy = trained({tiny.saved(tmp_path, architecture, **SIZES)!r}, deterministic=True)
tiny.ask(policy.model, [[user("a")]], temperature=1.0, top_p=0.9, max_tokens=3)
first, *others = (gradient_of(policy, forest(0)) for _ in range(4))
assert first.any() and all(torch.equal(first, each) for each in others)
""")


def test_attention_in_fp32_keeps_memory_in_proportion_to_the_context(tmp_path):
    policy, kept = trained(tiny.saved(tmp_path, "qwen3", **SIZES), precision="fp32"), []
    for length in (4000, 16000):
        before = torch.cuda.memory_allocated()
        logprobs = policy.logprobs(Tree([Example([1] * length, [2])]))
        kept.append(torch.cuda.memory_allocated() - before)
        del logprobs
    assert kept[1] < 5 * kept[0]
