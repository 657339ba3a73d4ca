"""The copy of a checkpoint that a started server reads."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests import tiny
from tracegym import Checkpoint
from tracegym.engine.networks import load_weights
from tracegym.engine.vllm.weights import weights_to_serve

EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def test_the_server_gets_the_trainers_rounding_which_spares_a_router(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ARCHITECTURES, "routed", ("glm4_moe", "smollm2", EXPERTS))
    folder = tiny.saved(tmp_path, "routed")
    Checkpoint(base_model="tiny").write(tmp_path)
    trainers = load_weights(folder, torch.device("cpu"), torch.bfloat16)[0].state_dict()
    with weights_to_serve(folder, in_bf16=True) as copy:
        served = load_file(Path(copy, "model.safetensors"))
    exact = {name for name, each in served.items() if each.dtype == torch.float32}
    assert exact == {"model.layers.1.mlp.gate.weight", "model.layers.1.mlp.gate.e_score_correction_bias"}
    # The experts are saved one by one, and are held as one tensor.
    for name in (name for name in served if ".experts." not in name):
        torch.testing.assert_close(served[name], trainers[name], rtol=0, atol=0)
