"""Starts a vLLM server for one stage, waits until it answers, and leaves none of its processes behind."""

import gc
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch

from tracegym.core.errors import InfraError, InputError
from tracegym.core.settings import RoundSettings, SamplerSettings
from tracegym.core.system.keeper import command_line
from tracegym.core.system.launcher import launched
from tracegym.core.system.progress import note
from tracegym.core.system.threads import wait
from tracegym.engine.dimensions import context_of
from tracegym.engine.networks import empty_network
from tracegym.engine.vllm.client import Server, free_port
from tracegym.engine.vllm.model import read_model
from tracegym.engine.vllm.probes import WEIGHT_TRANSFER
from tracegym.engine.vllm.settings import KEY_VARIABLE, command_words, program_of, served_rank

#: With these, the server would take itself for one of the trainer's ranks.
_OF_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "ROLE_RANK")
_OF_RENDEZVOUS = ("MASTER_", "TORCHELASTIC_")
_SLEEP = "--enable-sleep-mode"
#: With no trainer beside it, a model whose weights take more of a GPU than this gets nearly all of it.
_LARGE_SHARE = 0.3
#: A start may include a download, so it is given up only when its log has been still for this long.
_STILL_SECONDS = 1800
_STOP_SECONDS = 20
_ERROR = re.compile(r"\b(\w*Error: |error: |Value error, ).*")
_NO_CAUSE = re.compile(r"\b(INFO|WARNING)\b|CalledProcessError|raised in subprocess|validation error for")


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


def launch_for(name: str, weights: str, settings: SamplerSettings, training: RoundSettings | None) -> Launch:
    """How to start a server of the model `name`, which reads its weights from the folder `weights`."""
    flags, variables = _model_flags(read_model(name)[1], settings, training), _private_environment()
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
    words, port = command_words(settings.vllm_command), free_port()
    at = words.index("serve", 1) + 1 if "serve" in words[1:] else len(words)
    # The last of a repeated flag holds: the user's win over ours, except for the address.
    words = [program_of(words), *words[1:at], weights, *flags, *words[at:]]
    # Its environment is not activated, and it builds kernels with the ninja there.
    variables["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(words[0]).absolute().parent)])
    return Launch([*words, "--host", "127.0.0.1", "--port", str(port)], f"http://127.0.0.1:{port}", variables)


def _model_flags(config: Any, settings: SamplerSettings, training: RoundSettings | None) -> list[str]:
    alone = bool(torch.cuda.device_count()) and not training
    memory = memory_share(settings, _weights_share(config) if alone else 0.0)
    flags = ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    flags += ["--structured-outputs-config.backend", "guidance", "--gpu-memory-utilization", str(memory)]
    flags += ["--tensor-parallel-size", str(settings.vllm_gpus or 1)]
    # Its own default is up to 1,024, and a hybrid model does not start without a recurrent state for each.
    flags += ["--max-num-seqs", str(settings.concurrency)]
    if settings.context:
        flags += ["--max-model-len", str(min(settings.context, context_of(config)))]
    if config.get_text_config() is not config:
        flags.append("--language-model-only")
    return flags


def _private_environment() -> dict[str, str]:
    """For a server that reports to nobody, listens on loopback alone and wants a key."""
    variables = {
        key: value
        for key, value in os.environ.items()
        if key not in _OF_RANKS and not key.startswith(_OF_RENDEZVOUS)
    }
    variables |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if sys.platform == "linux":  # or its workers would listen on the address of the host's name
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    variables[KEY_VARIABLE] = secrets.token_urlsafe(24)  # other users of the machine can reach loopback
    return variables


def memory_share(settings: SamplerSettings, weights_share: float) -> float:
    """The server's share of each GPU, given that of its weights alone. Beside a trainer, give 0 for those."""
    return settings.vllm_memory or (0.9 if settings.vllm_gpus or weights_share > _LARGE_SHARE else 0.4)


def _weights_share(config: Any) -> float:
    """The share of a GPU that the model's weights take in bf16."""
    parameters: int = empty_network(config).num_parameters()
    return 2 * parameters / int(torch.cuda.get_device_properties(0).total_memory)


def devices_for(settings: SamplerSettings, training: RoundSettings | None) -> list[str]:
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


@contextmanager
def started(launch: Launch) -> Iterator[Server]:
    """Its log is removed at the end, unless something failed."""
    if os.name != "posix":
        raise InputError("vLLM needs Linux or macOS. On Windows, run tracegym in WSL.")
    gc.collect()
    torch.cuda.empty_cache()  # what an earlier stage has left would count against the server's share
    ours, theirs = socket.socketpair()
    with ours:
        with (
            theirs,
            tempfile.NamedTemporaryFile(prefix="tracegym-vllm-", suffix=".log", delete=False) as file,
        ):
            # The keeper ends the server's processes when the socket closes, as it does if we are killed.
            keeper = subprocess.Popen(
                command_line(theirs.fileno(), [*launch.words]),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                pass_fds=[theirs.fileno()],
                env=launch.variables,
                start_new_session=True,
            )
        log = Path(file.name)
        try:
            note(f"Starting vLLM. Its log is {log}.")
            server = Server(launch.url, launch.variables[KEY_VARIABLE], str(log))
            _await_start(server, keeper, ours, log)
            yield server
            survived = keeper.poll() is None
        finally:
            _stop(keeper, ours)
    if survived:
        log.unlink(missing_ok=True)


def _await_start(server: Server, keeper: "subprocess.Popen[bytes]", line: socket.socket, log: Path) -> None:
    while keeper.poll() is None:
        with suppress(InfraError):
            if wait(server.call("/v1/models", timeout=5)).status == 200:
                return
        if time.time() - log.stat().st_mtime > _STILL_SECONDS:
            raise InfraError(f"vLLM has neither started nor written for {_STILL_SECONDS} s. Read {log}.")
        time.sleep(0.2)
    kind, _, number = line.recv(64).decode().partition(" ")
    if kind == "errno":
        raise InputError(f"vllm_command cannot be run: {os.strerror(int(number))}. Check its program.")
    cause = cause_in(log.read_text(errors="replace"))
    raise InfraError(
        f"vLLM ended before it was ready: {cause[:600] or 'it wrote nothing'}\nIts log is {log}. "
        "If it lacked memory, lower context, or raise vllm_memory or vllm_gpus."
    )


def cause_in(log: str) -> str:
    """The first error that says more than that a child process failed, or else the last line."""
    lines = [each.strip() for each in log.splitlines() if each.strip()]
    errors = (_ERROR.search(each) for each in lines if not _NO_CAUSE.search(each))
    return next((each[0] for each in errors if each), "".join(lines[-1:]))


def _stop(keeper: "subprocess.Popen[bytes]", line: socket.socket) -> None:
    """Asked first, so that it frees its shared memory."""
    try:
        if keeper.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                for child in psutil.Process(keeper.pid).children():
                    child.terminate()
                keeper.wait(_STOP_SECONDS)
    finally:
        with suppress(OSError):  # the keeper has gone
            line.shutdown(socket.SHUT_WR)
        keeper.wait()
