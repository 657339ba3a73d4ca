"""Against a real vLLM server, whose command is in TRACEGYM_VLLM unless `vllm` is on the PATH."""

import asyncio
import os
import shutil
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM

import tracegym
from tests import tiny
from tests.engine.vllm.games import HELLO, QUICK, YES_OR_NO, Even, gap
from tracegym import InputError
from tracegym.core.settings import GRPOSettings
from tracegym.core.specs import open_model
from tracegym.engine.vllm import probes
from tracegym.engine.vllm.launch import launch_for, started
from tracegym.engine.vllm.publishing import publishing
from tracegym.engine.vllm.serving import served
from tracegym.pipeline.agents import AgentSettings
from tracegym.testing import assert_conforms
from tracegym.testing.samples import DOOR_TOOL
from tracegym.trainers.policy import Policy

COMMAND = os.environ.get("TRACEGYM_VLLM") or (shutil.which("vllm") and "vllm serve")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not COMMAND, reason="needs vLLM: set TRACEGYM_VLLM to '/path/to/vllm serve'"),
]
START = {"vllm": "start", "vllm_command": f"{COMMAND} --enforce-eager", "vllm_memory": 0.1, "context": 1024}
#: vLLM computes in 16 bits and the reference in 32. This bounds the mean error of a log-probability.
ROUNDING = 0.02


@pytest.fixture(scope="module")
def running(base):
    launch = launch_for(base, AgentSettings(**START), GRPOSettings(lora_rank=8))
    with started(launch) as server:
        yield server, launch.variables["VLLM_API_KEY"]


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", running[1])
    return running[0]


def offered(server):
    return [each["id"] for each in asyncio.run(server.call("/v1/models")).body["data"]]


def error(folder, samples, temperature=1.0):
    """How far the log-probabilities of (prompt, completion, log-probabilities) are from a plain network's."""
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    errors = [tiny.one_by_one(network, *ids, temperature) - torch.tensor(found) for *ids, found in samples]
    return torch.cat(errors).abs().mean().item()


def tokens_of(steps):
    return [(step.tokens.prompt, step.tokens.completion, step.tokens.logprobs) for step in steps]


def test_after_a_grpo_step_the_server_samples_from_the_new_weights(server, base, tmp_path):
    out, store, samples = tmp_path / "out", tmp_path / "traces.db", []

    def sample(*_):
        [_, adapter] = offered(server)
        prompt = list(range(10, 30))
        ask = partial(probes.sample, server, adapter, prompt=prompt, max_tokens=16)
        samples.extend((prompt, *ask(seed=seed)) for seed in range(4))

    options = {"steps": 1, "lora_rank": 8, "learning_rate": 0.02, "on_step": sample, **QUICK}
    checkpoint = tracegym.train_grpo(base, Even, out=out, store=store, vllm=server.url, **options)
    rollouts = tokens_of(run.steps[0] for run in tracegym.Store(store).trajectories())
    [metrics] = checkpoint.recipe[-1].history
    old, new = ((error(folder, rollouts), error(folder, samples)) for folder in (base, out))
    print(f"Errors before and after the step: old weights {old}, new {new}. Gap: {metrics['sampler_gap']}.")
    assert old[0] < ROUNDING < new[0] / 5
    assert new[1] < ROUNDING < old[1] / 5
    assert 0 < metrics["sampler_gap"] < ROUNDING
    assert offered(server) == [base]


def test_it_passes_the_checks_of_a_backend(server):
    assert "Honoured." in [each.detail for each in assert_conforms(f"vllm:{server.url}").checks]


def test_logprobs_are_at_the_sampling_temperature(server, base):
    steps = tiny.ask(open_model(f"vllm:{server.url}"), [HELLO] * 8, temperature=1.8, max_tokens=8)
    assert error(base, tokens_of(steps), 1.8) < ROUNDING < error(base, tokens_of(steps)) / 5


def test_a_cached_prefix_and_a_grammar_give_the_trainers_probabilities(server, base, tmp_path):
    settings = GRPOSettings(lora_rank=4, precision="fp32")
    policy = Policy.load(base, settings)
    kinds = [{}, {"response_format": YES_OR_NO}, {"tools": [DOOR_TOOL], "tool_choice": "required"}]
    with served(base, AgentSettings(vllm=server.url), settings) as model, publishing(policy, model, tmp_path):
        for version in (0, 1):
            policy.publish()
            for fields in kinds:  # the prompt fills several blocks of vLLM's cache
                found = gap(policy, model, HELLO * 40, **fields)
                assert found == (version, pytest.approx(0, abs=3 * ROUNDING))
            with policy.model.updating():
                tiny.nudge(policy.network, 0.1)
            assert gap(policy, model, HELLO * 40)[1] > 5 * ROUNDING


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"lora_rank": 20}, "--max-lora-rank 32"),
        ({"context": 2048}, "--max-model-len 2048"),
        ({"lora_rank": 0}, "VLLM_SERVER_DEV_MODE=1.*--weight-transfer-config"),
    ],
)
def test_a_flag_that_it_lacks_is_named(options, remedy, server, base, tmp_path):
    with pytest.raises(InputError, match=remedy):
        tracegym.train_grpo(base, Even, out=tmp_path, vllm=server.url, **QUICK | options)
    assert offered(server) == [base]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each side")
@pytest.mark.skipif(not find_spec("vllm"), reason="TRL's client needs the vllm extra")
def test_full_weights_reach_the_server(base, tmp_path):
    settings = GRPOSettings(lora_rank=0, precision="fp32")
    policy = Policy.load(base, settings)
    with (
        served(base, AgentSettings(**START, vllm_gpus=1), settings) as model,
        publishing(policy, model, tmp_path),
    ):
        policy.publish()
        with policy.model.updating():
            tiny.nudge(policy.network)
        assert gap(policy, model)[1] > 5 * ROUNDING
        policy.publish()
        assert gap(policy, model) == (1, pytest.approx(0, abs=3 * ROUNDING))
