"""From random weights to a checkpoint that an agent loads, for each kind of layer, and with QLoRA."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import tracegym
from tests import tiny
from tests.trainers.test_trees import rollouts
from tracegym import Checkpoint
from tracegym.core.settings import SFTSettings
from tracegym.trainers.export.hf import save
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import Tree

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning"),
]


def with_vision(folder):
    """As Qwen3.5 is published: the language model is one part of the folder."""
    text, tokenizer = tiny.network("qwen3_5")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text.config.to_dict(), vision_config=vision)
    for part in (AutoModelForImageTextToText.from_config(config), tokenizer):
        part.save_pretrained(folder)
    return folder


def varied(trajectory, environment):
    return sum(trajectory.steps[0].tokens.completion) % 7 / 7


@pytest.mark.parametrize(
    ("architecture", "qlora"),
    [
        ("qwen3_5", False),
        ("vision", False),
        ("qwen3", False),
        ("llama", False),
        ("sliding", False),
        ("qwen3", True),
    ],
)
def test_it_trains_exports_and_loads(architecture, qlora, tmp_path):
    base, store = tmp_path / "base", tmp_path / "traces.db"
    with_vision(base) if architecture == "vision" else tiny.saved(base, architecture)
    tracegym.collect(tiny.Coin, "expert", store=store, tasks=2)
    options = {"qlora": qlora, "learning_rate": 0.01, "precision": "fp32"}
    sft = tracegym.train_sft(base, store=store, out=tmp_path / "sft", epochs=8, **options).recipe[-1]
    assert sft.history[-1]["loss"] < 0.9 * sft.history[0]["loss"]
    sizes = {"steps": 1, "tasks_per_step": 1, "rollouts": 4, "max_tokens": 6, "rewards": {varied: 1}}
    _, grpo = tracegym.train_grpo(
        tmp_path / "sft", tiny.Coin, out=tmp_path / "grpo", **sizes | options
    ).recipe
    assert grpo.history[0]["grad_norm"] > 0
    assert grpo.history[0]["ratio_error"] < 1e-2

    tracegym.export_checkpoint(tmp_path / "grpo", tmp_path / "hf")
    plain, problems = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(problems.values())
    before = AutoModelForCausalLM.from_pretrained(tmp_path / "sft")
    assert not all(map(torch.equal, plain.parameters(), before.parameters()))
    create_agent = pytest.importorskip("langchain.agents").create_agent
    model = tracegym.load(tmp_path / "hf", framework="langchain").bind(max_tokens=3)
    reply = create_agent(model).invoke({"messages": [("user", "Toss.")]})["messages"][-1]
    assert 1 <= reply.usage_metadata["output_tokens"] <= 3


def test_qlora_holds_four_bits_and_merges_into_the_unrounded_weights(tmp_path):
    base = tiny.saved(tmp_path / "base", hidden_size=64, intermediate_size=128)
    policy = Policy.load(base, SFTSettings(qlora=True, precision="fp32"))
    layer = policy.network.model.layers[0].mlp.up_proj
    assert type(layer.base_layer).__name__ == "Linear4bit"
    assert layer.base_layer.weight.nbytes == 64 * 128 // 2
    tiny.nudge(policy.network)
    tree, gradients = Tree(rollouts("appended")), []
    for tree.kept_tokens in (None, 1):  # the second time, every layer is computed again
        policy.logprobs(tree).sum().backward()
        gradients.append(tiny.gradient(policy.network))
        policy.clear_gradient()
    assert tiny.relative_error(*gradients) < 1e-4
    update = 2 * (layer.lora_B["default"].weight @ layer.lora_A["default"].weight).detach().cpu()
    save(policy, Checkpoint(base_model=base), tmp_path / "out")
    after, before = (AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "out", base))
    assert not hasattr(after.config, "quantization_config")
    found = after.model.layers[0].mlp.up_proj.weight - before.model.layers[0].mlp.up_proj.weight
    assert tiny.relative_error(found, update) < 1e-4


def test_bitsandbytes_is_imported_without_a_request_to_the_hub(tmp_path):
    program = f"""
import os, sys
from tracegym.core.settings import SFTSettings
from tracegym.trainers.policy import Policy
sys.addaudithook(lambda event, _: event in ("socket.getaddrinfo", "socket.connect") and os._exit(3))
Policy.load({tiny.saved(tmp_path)!r}, SFTSettings())
assert "bitsandbytes" in sys.modules and sys.modules.get("kernels", True)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "kernels" not in done.stderr, done.stderr
