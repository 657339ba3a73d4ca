"""Publishes full weights, through TRL's client and vLLM's NCCL weight transfer."""

import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from tracegym.core.errors import InfraError, InputError, describe, warn
from tracegym.plugins.models.hf.weights import best_device
from tracegym.plugins.models.vllm.model import VLLMModel
from tracegym.plugins.models.vllm.pool import Weights
from tracegym.plugins.models.vllm.server import Server
from tracegym.trainers.policy import Policy
from tracegym.trainers.publishing.names import served_name

#: Under FSDP a weight is whole only while it is sent, so this bounds the memory that sending takes.
_PARCEL_BYTES = 1 << 30
_OWN_ADDRESS = "VLLM_HOST_IP"


def check_can_send() -> None:
    if best_device().type != "cuda":
        raise InputError(
            "Full weights reach vLLM over NCCL, which needs CUDA GPUs. Give a lora_rank above 0."
        )
    if find_spec("vllm") is None:
        raise InputError(
            'Sending full weights needs vLLM beside tracegym. In its checkout, run: pip install ".[vllm]", '
            "or give a lora_rank above 0."
        )


class FullWeights:
    def __init__(self, policy: Policy, model: VLLMModel) -> None:
        self._policy, self._model, self._pool = policy, model, model.pool
        self._clients: list[Any] = []

    def publish(self) -> None:
        # A call under way would see half of the weights, and would keep its old prefix in the cache.
        with self._pool.quiet():
            self._send()

    def _send(self) -> None:
        network, weights = self._policy.network, self._policy.named_weights()
        named = ((served_name(name, network.config, self._model.config), each) for name, each in weights)
        try:
            with _sending(), ExitStack() as updates:
                for server in self._pool.servers[len(self._clients) :]:
                    self._clients.append(_connect(server, network.device))
                for client in self._clients:
                    updates.callback(client.reset_prefix_cache)
                    updates.enter_context(client.weight_update())
                for parcel in parcels(named, _PARCEL_BYTES):
                    listed = [(name, str(w.dtype).removeprefix("torch."), [*w.shape]) for name, w in parcel]
                    for client in self._clients:
                        client.update_named_params(listed, iter(parcel))
        finally:
            deque(weights, maxlen=0)  # the other ranks wait until all have been read
        self._pool.weights = Weights(0 if self._pool.weights is None else self._pool.weights.version + 1)

    def close(self) -> None:
        for client, server in zip(self._clients, self._pool.servers, strict=False):
            client.close_communicator()
            if not server.ours:
                warn(f"The {server} now has trained weights under the old name. Restart it before other use.")


def parcels(weights: Iterable[tuple[str, Tensor]], size: int) -> Iterator[list[tuple[str, Tensor]]]:
    """The weights in order, in lists that each end once they hold `size` bytes."""
    parcel, held = [], 0
    for name, weight in weights:
        parcel.append((name, weight))
        if (held := held + weight.nbytes) >= size:
            yield parcel
            parcel, held = [], 0
    if parcel:
        yield parcel


@contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TRL's client raises the bare class
        raise InfraError(
            f"The weights did not reach vLLM: {describe(error)}. Restart the server, and resume the run."
        ) from error


def _connect(server: Server, device: Any) -> Any:
    from trl.generation.vllm_client import VLLMClient

    class Keyed(VLLMClient):  # type: ignore[misc]
        """TRL's client takes no API key, and this comes before its first request."""

        def check_server(self, *args: Any, **kwargs: Any) -> None:
            self.session.headers.update(server.headers)
            self.session.trust_env = not server.local

    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    client = Keyed(server.url, group_port=port)
    with ExitStack() as stack:
        # Without this, vLLM finds the trainer's address by the route to a public host.
        if server.local and _OWN_ADDRESS not in os.environ:
            os.environ[_OWN_ADDRESS] = "127.0.0.1"
            stack.callback(os.environ.pop, _OWN_ADDRESS)
        client.init_communicator(device)
    return client
