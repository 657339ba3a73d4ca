"""The formulas, against the bytes of the tensors that real networks make."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import tiny
from tracegym.core.settings import TrainSettings
from tracegym.engine import linear
from tracegym.engine.sampler.model import HFModel
from tracegym.pipeline.planning.devices import named
from tracegym.pipeline.planning.sampling import sequence_bytes
from tracegym.pipeline.planning.shape import shape_of
from tracegym.pipeline.planning.training import Pass, Trainer
from tracegym.trainers.network import budget
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import Example, Tree

SIZES = {"hidden_size": 128, "intermediate_size": 448, "head_dim": 32, "num_hidden_layers": 4}
RECURRENT = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
}


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside the block have held at once."""

    def __init__(self):
        super().__init__()
        self.most, self._live = 0, {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        given = {id(each.untyped_storage()) for each in tree_leaves(arguments) if torch.is_tensor(each)}
        result = operator(*arguments, **options or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.most = max(self.most, sum(self._live.values()))
        return result


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("architecture", "rank", "held", "compute", "fused", "recomputed"),
    [
        ("llama", 4, torch.float32, torch.float32, True, 0),
        ("llama", 4, torch.float32, torch.bfloat16, True, 0),
        # As on a GPU: PEFT's own layers, and transformers' own norms.
        ("qwen3", 4, torch.bfloat16, torch.bfloat16, False, 0),
        ("qwen3", 4, torch.bfloat16, torch.bfloat16, False, 4),
        ("qwen3", 4, torch.float32, torch.bfloat16, False, 0),
        ("qwen3", 0, torch.float32, torch.bfloat16, False, 0),
        ("qwen3_5", 4, torch.bfloat16, torch.bfloat16, False, 0),
        ("qwen3_5", 4, torch.bfloat16, torch.bfloat16, False, 4),
    ],
    ids=str,
)
def test_a_pass_holds_what_is_planned(architecture, rank, held, compute, fused, recomputed, monkeypatch):
    if not fused:
        monkeypatch.setattr(linear, "_available", lambda: False)
    elif not linear.suits(torch.ones(1, dtype=compute)):
        pytest.skip("this processor has no fast path for the type")
    network, tokenizer = tiny.network(
        architecture, **SIZES, **(RECURRENT if architecture == "qwen3_5" else {})
    )
    shape, tokens = shape_of(network), 768
    policy = Policy(HFModel(network.to(held), tokenizer, "hf:tiny"), TrainSettings(lora_rank=rank), compute)
    policy.budget = replace(policy.budget, most=1 if recomputed else tokens)
    with Peak() as peak:
        policy.logprobs(Tree([Example([1], [2] * tokens)])).sum().backward()
    planned = Pass(shape, tokens, tokens, "cpu", compute.itemsize, held.itemsize, rank, fused).peak(
        recomputed
    )
    assert planned == pytest.approx(peak.most, rel=0.1)


@pytest.mark.heavy
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
def test_a_tree_of_the_budgets_size_takes_about_the_budget(architecture):
    network, tokenizer = tiny.network(
        architecture, **SIZES, **(RECURRENT if architecture == "qwen3_5" else {})
    )
    shape = shape_of(network)
    policy, room = Policy(HFModel(network, tokenizer, "hf:tiny"), TrainSettings(lora_rank=4)), 64 << 20
    each = policy._measure().each_token
    planned = Pass(shape, 1, 1, "cpu", 4, 4, 4, linear.suits(torch.ones(1))).token_bytes
    assert planned == pytest.approx(each, rel=0.1)
    tokens = budget.tokens_in(room, each, 4)
    with Peak() as peak:
        policy.logprobs(Tree([Example([1] * (tokens - 1), [2])])).sum().backward()
    assert 0.8 < peak.most / room < 1.3


@pytest.mark.parametrize("architecture", ["llama", "sliding", "qwen3_5", "softcap", "gpt2"])
def test_the_kv_cache_is_that_of_transformers(architecture):
    network, _ = tiny.network(architecture, **({"sliding_window": 7} if architecture == "softcap" else {}))
    with torch.no_grad():
        cache = network(input_ids=torch.ones(1, 100, dtype=torch.long), use_cache=True).past_key_values
    held = [each for layer in cache.layers for each in tree_leaves(vars(layer)) if torch.is_tensor(each)]
    found, shape = sum(each.nbytes for each in held if each.is_floating_point()), shape_of(network)
    # Between steps, transformers keeps one token fewer than the window.
    found += shape.kinds.get("sliding", 0) * 2 * 2 * 8 * 4
    assert sequence_bytes(shape, 100, 4) == found


@pytest.mark.parametrize("architecture", sorted(tiny.ARCHITECTURES.keys() - {"gemma4"}))
def test_the_config_tells_what_the_trainer_finds_by_trying(architecture):
    network, tokenizer = tiny.network(architecture)
    shape, settings = shape_of(network), TrainSettings(lora_rank=4)
    policy = Policy(HFModel(network, tokenizer, "hf:tiny"), settings)
    assert shape.plain_head == policy._plain_head
    if not shape.experts:
        assert shape.branches == (not policy.model.cannot_branch)
        trained = sum(each.numel() for each in policy.parameters())
        assert Trainer(shape, named("H100"), settings, 0).trained == trained


def test_fsdp_gathers_a_few_layers_in_the_type_of_products_and_keeps_no_casts():
    shape = shape_of(tiny.network("qwen3", **SIZES)[0])
    trainer = Trainer(shape, named("H100"), TrainSettings(lora_rank=0, gpus=4, parallel="fsdp"), 80 << 30)
    gathered = shape.parameters - 2 * shape.layers[0].parameters
    assert trainer.update(64, 1)["weights"] == 4 * shape.parameters // 4 + 2 * gathered
