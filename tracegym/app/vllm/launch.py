"""The command line and environment of the vLLM server that a stage starts."""

import os
import secrets
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tracegym.app.agents import AgentSettings
from tracegym.app.launching import launched
from tracegym.app.vllm.checking import command_words, program_of
from tracegym.core.errors import InputError
from tracegym.core.training import RoundSettings
from tracegym.plugins.models.hf.tokens import context_of
from tracegym.plugins.models.vllm.addresses import KEY_VARIABLE
from tracegym.plugins.models.vllm.model import read_model
from tracegym.plugins.models.vllm.requirements import WEIGHT_TRANSFER, served_rank

#: With these, the server would take itself for one of the trainer's ranks.
_OF_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "ROLE_RANK")
_OF_RENDEZVOUS = ("MASTER_", "TORCHELASTIC_")
_SLEEP = "--enable-sleep-mode"
#: With no trainer beside it, a model whose weights take more of a GPU than this gets nearly all of it.
LARGE_SHARE = 0.3


@dataclass(frozen=True)
class Launch:
    words: list[str]
    url: str
    variables: dict[str, str] = field(repr=False)

    @property
    def sleeps(self) -> bool:
        """The last of a repeated flag holds."""
        flags = [each for each in self.words if each in (_SLEEP, "--no-enable-sleep-mode")]
        return flags[-1:] == [_SLEEP] and "VLLM_SERVER_DEV_MODE" in self.variables


def launch_for(name: str, weights: str, settings: AgentSettings, training: RoundSettings | None) -> Launch:
    config = read_model(name)[1]
    large = bool(torch.cuda.device_count()) and not training and _is_large(config)
    memory = settings.vllm_memory or (0.9 if settings.vllm_gpus or large else 0.4)
    flags = ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    flags += ["--structured-outputs-config.backend", "guidance", "--gpu-memory-utilization", str(memory)]
    flags += ["--tensor-parallel-size", str(settings.vllm_gpus or 1)]
    # Its own default is up to 1,024, and a hybrid model does not start without a recurrent state for each.
    flags += ["--max-num-seqs", str(settings.concurrency)]
    if settings.context:
        flags += ["--max-model-len", str(min(settings.context, context_of(config)))]
    if config.get_text_config() is not config:
        flags.append("--language-model-only")
    variables = {
        key: value
        for key, value in os.environ.items()
        if key not in _OF_RANKS and not key.startswith(_OF_RENDEZVOUS)
    }
    variables |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if sys.platform == "linux":  # or its workers would listen on the address of the host's name
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    variables[KEY_VARIABLE] = secrets.token_urlsafe(24)  # other users of the machine can reach loopback
    if devices := devices_for(settings, training):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    if training and devices and not settings.vllm_gpus:
        flags.append(_SLEEP)
        variables["VLLM_SERVER_DEV_MODE"] = "1"
    if training and training.lora_rank:
        flags += ["--enable-lora", "--max-lora-rank", str(served_rank(training.lora_rank))]
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "True"
    elif training:
        flags += ["--weight-transfer-config", WEIGHT_TRANSFER]
        variables["VLLM_SERVER_DEV_MODE"] = "1"
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    words = command_words(settings)
    at = words.index("serve", 1) + 1 if "serve" in words[1:] else len(words)
    # The last of a repeated flag holds: the user's win over ours, except for the address.
    words = [program_of(words), *words[1:at], weights, *flags, *words[at:]]
    # Its environment is not activated, and it builds kernels with the ninja there.
    variables["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(words[0]).absolute().parent)])
    return Launch([*words, "--host", "127.0.0.1", "--port", str(port)], f"http://127.0.0.1:{port}", variables)


def _is_large(config: Any) -> bool:
    """Whether its weights would take most of the share that leaves room for another model."""
    with torch.device("meta"):
        parameters: int = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
    return 2 * parameters > LARGE_SHARE * int(torch.cuda.get_device_properties(0).total_memory)


def devices_for(settings: AgentSettings, training: RoundSettings | None) -> list[str]:
    """The server's GPUs, as CUDA_VISIBLE_DEVICES names them. There are none on a machine that has none."""
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [each.strip() for each in listed.split(",")] if listed else [*map(str, range(count))]
    return share_out(visible[:count], (launched() or training.gpus) if training else 0, settings.vllm_gpus)


def share_out(visible: list[str], trainer: int, server: int) -> list[str]:
    """The `server` GPUs after the trainer's, or the first if it has none of its own."""
    if not server:
        return visible[:1]
    if trainer + server > len(visible):
        asked = f"gpus is {trainer} and vllm_gpus is {server}" if trainer else f"vllm_gpus is {server}"
        raise InputError(
            f"{asked}, but the GPUs visible here number {len(visible)}. "
            "Ask for fewer: with vllm_gpus: 0 the server shares the first."
        )
    # Without a trainer the first is still left free if it can be, for a reviewer or a kept model.
    return visible[trainer or int(len(visible) > server) :][:server]
