"""Gives the weights under training to the vLLM servers that sample for it."""

import asyncio
import json
import os
import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save
from torch import Tensor

from tracegym.core.errors import InfraError, InputError, describe, warn
from tracegym.core.system.files import make_folder
from tracegym.core.system.threads import wait
from tracegym.engine.networks import best_device
from tracegym.engine.tokens import TokenModel
from tracegym.engine.vllm import probes
from tracegym.engine.vllm.client import PAUSES, Response, Server, Weights, free_port
from tracegym.engine.vllm.model import VLLMModel
from tracegym.engine.vllm.settings import served_rank

#: Under FSDP a weight is whole only while it is sent, so this bounds the memory that sending takes.
_BUCKET_BYTES = 1 << 30
_OWN_ADDRESS = "VLLM_HOST_IP"


class Trained(Protocol):
    """What is needed of a policy under training."""

    network: Any
    #: PEFT's wrapper, or None with full weights.
    lora: Any
    sampler: TokenModel
    publish: Callable[[], None] | None
    server_sleeps: Callable[[], AbstractContextManager[None]] | None

    def named_weights(self) -> Iterator[tuple[str, Tensor]]: ...


@contextmanager
def publishing(policy: Trained, model: VLLMModel, folder: Path) -> Iterator[None]:
    """Inside the block `model` is the policy's sampler, and `policy.publish` gives it the weights.

    Adapters are written under `folder`, which the servers must be able to read.
    """
    model.pool.weights = None
    publisher = _FullWeights(policy, model) if policy.lora is None else _Adapters(policy, model, folder)
    with closing(publisher):
        own, policy.sampler = policy.sampler, model
        policy.publish, policy.server_sleeps = publisher.publish, sleep_of(model)
        try:
            yield
        finally:
            policy.sampler, policy.publish, policy.server_sleeps = own, None, None


def sleep_of(model: VLLMModel) -> Callable[[], AbstractContextManager[None]] | None:
    return next((server.asleep for server in model.pool.servers if server.sleeps), None)


def served_name(name: str, trained: Any, served: Any) -> str:
    """`trained` is the config of the network that has the weight, and `served` that of the servers' model.

    Of a multimodal model such as Qwen3.5, transformers loads the text part alone, under shorter names.
    vLLM loads all of it, and would take an adapter with those names and apply none of it.
    """
    whole, text_alone = served.get_text_config() is not served, trained.get_text_config() is trained
    if whole and text_alone and name.startswith("model."):
        return name.replace("model.", "model.language_model.", 1)
    return name


class _Adapters:
    """Publishes a LoRA as a file, which each server loads under a new name."""

    def __init__(self, policy: Trained, model: VLLMModel, folder: Path) -> None:
        self._policy, self._model, self._pool = policy, model, model.pool
        [(self._slot, self._config)] = policy.lora.peft_config.items()
        # Other runs may share the servers. The folder is scratch, which the next save clears after a kill.
        self._run = f"tracegym-{secrets.token_hex(4)}"
        self._folder = folder.resolve() / f".writing-{self._run}"
        self._written: list[str] = []

    def publish(self) -> None:
        tensors = {self._key(name): each.to("cpu", copy=True) for name, each in self._policy.named_weights()}
        before = self._pool.weights
        if before is None:
            self._try_out(tensors)
        version = 0 if before is None else before.version + 1
        name, path = self._write(str(version), tensors)
        wait(self._load_everywhere(name, path))
        self._pool.weights = Weights(version, name, path)
        self._drop([each for each in self._written[:-1] if each not in self._pool.in_use()])

    def close(self) -> None:
        self._drop(self._written[:])
        shutil.rmtree(self._folder, ignore_errors=True)

    def _key(self, name: str) -> str:
        """As in a file of PEFT's."""
        name = served_name(name, self._policy.network.config, self._model.config)
        return "base_model.model." + name.replace(f".{self._slot}.weight", ".weight")

    def _write(self, version: str, tensors: dict[str, Tensor]) -> tuple[str, str]:
        name = f"{self._run}-{version}"
        make_folder(self._folder.parent)
        (folder := self._folder / name).mkdir(parents=True)
        self._written.append(name)
        config = {key: getattr(self._config, key) for key in ("r", "lora_alpha", "use_rslora", "bias")}
        config |= {"peft_type": "LORA", "target_modules": sorted({key.split(".")[-3] for key in tensors})}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        (folder / "adapter_model.safetensors").write_bytes(
            save({key: each.contiguous() for key, each in tensors.items()})
        )
        return name, str(folder)

    def _try_out(self, tensors: dict[str, Tensor]) -> None:
        """A new LoRA changes nothing, so one of noise shows that each server loads and applies ours."""
        noise = torch.Generator().manual_seed(0)
        noisy = {key: torch.randn(each.shape, generator=noise) / 16 for key, each in tensors.items()}
        name, path = self._write("trial", noisy)
        for server, base in self._pool.models.items():
            if (response := wait(server.load_adapter(name, path))).status != 200:
                raise InputError(self._why_not(server, response))
            (ids, before), (other_ids, after) = (
                probes.sample(server, each, max_tokens=4) for each in (base, name)
            )
            if ids == other_ids and all(abs(a - b) < 1e-4 for a, b in zip(before, after, strict=True)):
                raise InputError(
                    f"The {server} loads this model's LoRA, but samples as if it had none. "
                    "Start it without --lora-target-modules, upgrade vLLM, or leave out vllm."
                )

    def _why_not(self, server: Server, response: Response) -> str:
        if response.status == 404 or "No adapter found" in response.text:
            remedy = (
                f"It must be able to read {self._folder.parent}: choose an --out on a disk that it shares. "
                "If it runs as another user, make that folder yourself first, so that it is not private."
            )
        else:
            remedy = f"Start it with --enable-lora --max-lora-rank {served_rank(self._config.r)}."
        return f"The {server} cannot load the LoRA. {remedy} It said: {response.text}"

    async def _load_everywhere(self, name: str, path: str) -> None:
        """One server is enough: another is given the adapter when it is next asked for a reply."""
        for pause in (0.0, *PAUSES):
            await asyncio.sleep(pause)
            faults = await asyncio.gather(*(self._load(each, name, path) for each in self._pool.servers))
            if not all(faults):
                for fault in filter(None, faults):
                    warn(f"{fault} Training goes on with the other servers.")
                return
        raise InfraError(f"{faults[0]} Start it again, and resume the run.")

    async def _load(self, server: Server, name: str, path: str) -> str | None:
        try:
            response = await server.load_adapter(name, path)
        except InfraError as error:
            return str(error)
        loaded = response.status == 200 or "already been loaded" in response.text  # a response was lost
        return None if loaded else self._why_not(server, response)

    def _drop(self, names: list[str]) -> None:
        for name in names:
            for server in self._pool.servers:
                with suppress(InfraError):  # a server that has gone took its adapters with it
                    wait(server.unload_adapter(name))
            shutil.rmtree(self._folder / name, ignore_errors=True)
            self._written.remove(name)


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


class _FullWeights:
    """Publishes all weights over NCCL, with TRL's client."""

    def __init__(self, policy: Trained, model: VLLMModel) -> None:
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
                for bucket in buckets(named, _BUCKET_BYTES):
                    listed = [(name, str(w.dtype).removeprefix("torch."), [*w.shape]) for name, w in bucket]
                    for client in self._clients:
                        client.update_named_params(listed, iter(bucket))
        finally:
            deque(weights, maxlen=0)  # the other ranks wait until all have been read
        self._pool.weights = Weights(0 if self._pool.weights is None else self._pool.weights.version + 1)

    def close(self) -> None:
        for client, server in zip(self._clients, self._pool.servers, strict=False):
            client.close_communicator()
            if not server.ours:
                warn(f"The {server} now has trained weights under the old name. Restart it before other use.")


def buckets(weights: Iterable[tuple[str, Tensor]], size: int) -> Iterator[list[tuple[str, Tensor]]]:
    """The weights in order, in lists that each end once they hold `size` bytes."""
    bucket, held = [], 0
    for name, weight in weights:
        bucket.append((name, weight))
        if (held := held + weight.nbytes) >= size:
            yield bucket
            bucket, held = [], 0
    if bucket:
        yield bucket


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

    client = Keyed(server.url, group_port=free_port())
    with ExitStack() as stack:
        # Without this, vLLM finds the trainer's address by the route to a public host.
        if server.local and _OWN_ADDRESS not in os.environ:
            os.environ[_OWN_ADDRESS] = "127.0.0.1"
            stack.callback(os.environ.pop, _OWN_ADDRESS)
        client.init_communicator(device)
    return client
