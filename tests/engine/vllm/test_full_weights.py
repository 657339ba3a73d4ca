"""TRL's real client, with a queue in the place of NCCL."""

import os
from queue import Queue
from unittest.mock import Mock

import pytest
import torch
from trl.generation import vllm_client

from tests import tiny
from tests.engine.vllm.games import gap
from tests.engine.vllm.standin import Refusal, StandIn
from tracegym import InfraError, InputError, TracegymWarning
from tracegym.core.settings import GRPOSettings
from tracegym.core.specs import open_model
from tracegym.engine.vllm.client import Server
from tracegym.engine.vllm.probes import check_trains
from tracegym.engine.vllm.publishing import _connect, buckets, publishing
from tracegym.trainers.policy import Policy


class Receiver(StandIn):
    """Adds the routes of vLLM's development mode."""

    def __init__(self, base):
        super().__init__([base, "--logprobs-mode", "processed_logprobs"], {"VLLM_API_KEY": "key"})
        self.wire, self.calls, self.broken = Queue(), [], None

    def answer(self, path, body, headers):
        if path.startswith("/v1"):
            return super().answer(path, body, headers)
        self.calls.append((path, body))
        if path == self.broken:
            raise Refusal(400, "Out of memory.")
        if path == "/update_weights":
            weights, listed = self.networks[self.name].state_dict(), body["update_info"]
            for name, shape in zip(listed["names"], listed["shapes"], strict=True):
                weights[name].copy_(self.wire.get(timeout=10).view(shape))
        config = {"weight_transfer_config": {"backend": "nccl"}, "model_config": {"quantization": None}}
        return {"vllm_config": config, "world_size": 1}


@pytest.fixture
def receivers(base, monkeypatch):
    servers = [Receiver(base), Receiver(base)]
    wires = iter(each.wire for each in servers)
    of_vllm = {
        "is_vllm_available": lambda: True,
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "get_ip": lambda: os.environ["VLLM_HOST_IP"],
        "open_trainer_endpoint": lambda _: Mock(put=next(wires).put),
        "packed_nccl_broadcast_producer": lambda iterator, group, src, post_iter_func: [
            group.put(post_iter_func(each).cpu().flatten()) for each in iterator
        ],
    }
    for name, value in of_vllm.items():
        monkeypatch.setattr(vllm_client, name, value, raising=False)
    connect = _connect
    monkeypatch.setattr("tracegym.engine.vllm.publishing._connect", lambda server, _: connect(server, "cuda"))
    monkeypatch.setattr("tracegym.engine.vllm.publishing._BUCKET_BYTES", 1 << 16)
    monkeypatch.setenv("VLLM_API_KEY", "key")
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    yield servers
    for server in servers:
        server.close()


def test_every_server_gets_all_the_weights_and_forgets_its_prefixes(receivers, base, tmp_path):
    policy = Policy.load(base, GRPOSettings(lora_rank=0, precision="fp32"))
    model = open_model("vllm:" + ",".join(each.url for each in receivers))
    with pytest.warns(TracegymWarning, match="Restart it"), publishing(policy, model, tmp_path):
        policy.publish()
        with policy.model.updating():
            tiny.nudge(policy.network)
        assert gap(policy, model)[1] > 0.01
        policy.publish()
        assert gap(policy, model) == (1, pytest.approx(0, abs=1e-4))
        for server in receivers:
            held = server.networks[base].state_dict()
            assert all(torch.equal(each.cpu(), held[name]) for name, each in policy.named_weights())
            paths = [path for path, _ in server.calls]
            assert paths[-3:] == ["/update_weights", "/finish_weight_update", "/reset_prefix_cache"]
            assert paths.count("/start_weight_update") == 2 < paths.count("/update_weights")
            assert (
                dict(server.calls)["/init_weight_transfer_engine"]["init_info"]["master_address"]
                == "127.0.0.1"
            )
        assert "VLLM_HOST_IP" not in os.environ
        receivers[1].broken = "/update_weights"
        with pytest.raises(InfraError, match=r"Out of memory.*resume the run"):
            policy.publish()


def test_a_failing_route_is_not_taken_for_a_missing_flag(receivers):
    check_trains(server := Server(receivers[0].url), 0, 8)
    receivers[0].broken = "/server_info?config_format=json"
    with pytest.raises(InputError, match=r"fails at /server_info.*Out of memory"):
        check_trains(server, 0, 8)


def test_full_weights_go_in_parcels_of_a_bounded_size():
    weights = [(str(at), torch.zeros(size)) for at, size in enumerate([1, 1, 9, 2, 1])]
    assert [[name for name, _ in each] for each in buckets(weights, 8)] == [["0", "1"], ["2"], ["3"], ["4"]]
