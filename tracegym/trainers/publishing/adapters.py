"""Publishes a LoRA: each version under a new name, so that no cached prefix of an older one is used."""

import asyncio
import json
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from tracegym.core.errors import InfraError, InputError, warn
from tracegym.core.files import make_folder
from tracegym.core.threads import wait
from tracegym.plugins.models.vllm import pool, probes
from tracegym.plugins.models.vllm.model import VLLMModel
from tracegym.plugins.models.vllm.pool import Weights
from tracegym.plugins.models.vllm.requirements import served_rank
from tracegym.plugins.models.vllm.server import Answer, Server
from tracegym.trainers.policy import Policy
from tracegym.trainers.publishing.names import served_name


class Adapters:
    def __init__(self, policy: Policy, model: VLLMModel, folder: Path) -> None:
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
            if (answer := wait(server.load_adapter(name, path))).status != 200:
                raise InputError(self._why_not(server, answer))
            (ids, before), (other_ids, after) = (
                probes.sample(server, each, max_tokens=4) for each in (base, name)
            )
            if ids == other_ids and all(abs(a - b) < 1e-4 for a, b in zip(before, after, strict=True)):
                raise InputError(
                    f"The {server} loads this model's LoRA, but samples as if it had none. "
                    "Start it without --lora-target-modules, upgrade vLLM, or leave out vllm."
                )

    def _why_not(self, server: Server, answer: Answer) -> str:
        if answer.status == 404 or "No adapter found" in answer.text:
            remedy = (
                f"It must be able to read {self._folder.parent}: choose an --out on a disk that it shares. "
                "If it runs as another user, make that folder yourself first, so that it is not private."
            )
        else:
            remedy = f"Start it with --enable-lora --max-lora-rank {served_rank(self._config.r)}."
        return f"The {server} cannot load the LoRA. {remedy} It said: {answer.text}"

    async def _load_everywhere(self, name: str, path: str) -> None:
        """One server is enough: another is given the adapter when it is next asked for a reply."""
        for pause in (0.0, *pool.PAUSES):
            await asyncio.sleep(pause)
            faults = await asyncio.gather(*(self._load(each, name, path) for each in self._pool.servers))
            if not all(faults):
                for fault in filter(None, faults):
                    warn(f"{fault} Training goes on with the other servers.")
                return
        raise InfraError(f"{faults[0]} Start it again, and resume the run.")

    async def _load(self, server: Server, name: str, path: str) -> str | None:
        try:
            answer = await server.load_adapter(name, path)
        except InfraError as error:
            return str(error)
        loaded = answer.status == 200 or "already been loaded" in answer.text  # an answer was lost
        return None if loaded else self._why_not(server, answer)

    def _drop(self, names: list[str]) -> None:
        for name in names:
            for server in self._pool.servers:
                with suppress(InfraError):  # a server that has gone took its adapters with it
                    wait(server.unload_adapter(name))
            shutil.rmtree(self._folder / name, ignore_errors=True)
            self._written.remove(name)
