"""Refuses `vllm` settings that cannot work, before any weights are loaded."""

import shlex
import shutil
from pathlib import Path

from tracegym.core.errors import InputError
from tracegym.core.registry import registry
from tracegym.core.settings import RoundSettings
from tracegym.engine.vllm.addresses import KEY_VARIABLE, read_urls
from tracegym.pipeline.agents import AgentSettings

START = "start"
_SECRETS = {"--api-key": KEY_VARIABLE, "--hf-token": "HF_TOKEN"}


def check_settings(settings: AgentSettings, training: RoundSettings | None = None) -> None:
    """What is wrong on any machine."""
    command_words(settings)
    if settings.vllm not in (None, START):
        if "/" not in settings.vllm and "@" not in settings.vllm:
            raise InputError(
                "vllm is neither start nor a URL, such as http://localhost:8000. Give one of them."
            )
        read_urls(settings.vllm)
    if training is None:
        return
    overlapping = getattr(training, "overlap", None) == "on"
    if settings.vllm is None:
        if overlapping and settings.ray:
            raise InputError(
                "With overlap, episodes on Ray would spend their time limit waiting for updates. "
                "Sample with vllm on GPUs of its own, or leave out overlap."
            )
        if training.parallel == "fsdp":
            raise InputError(
                "Under parallel: fsdp no GPU has the whole model to sample from, so GRPO needs vLLM. "
                "Give vllm the value start, or use parallel: ddp."
            )
    elif training.deterministic:
        raise InputError("vLLM's samples differ from run to run. Leave out deterministic or vllm.")
    elif settings.vllm == START and not settings.vllm_gpus and overlapping:
        raise InputError(
            "On the trainer's GPU, vLLM sleeps during updates. Give vllm_gpus, or leave out overlap."
        )
    elif training.temperature > 2:
        raise InputError("vLLM samples at no temperature above 2. Lower temperature, or leave out vllm.")
    elif settings.vllm == START and not training.lora_rank and not settings.vllm_gpus:
        raise InputError(
            "Full weights reach vLLM over NCCL, which cannot share a GPU with the trainer. "
            "Give vllm_gpus of 1 or more, or a lora_rank above 0."
        )


def check_machine(name: str, settings: AgentSettings, training: RoundSettings | None = None) -> None:
    """What is wrong here: no such program, too few GPUs, or a server that is not as it must be."""
    registry().load("model", "vllm")  # names the extra to install
    from tracegym.engine.vllm.client import Server
    from tracegym.engine.vllm.launch import devices_for
    from tracegym.engine.vllm.probes import check_serves, check_trains, served_rank

    if settings.vllm == START:
        program_of(command_words(settings))
        devices_for(settings, training)
    else:
        for server in map(Server, read_urls(settings.vllm or "")):
            check_serves(server, name, settings.context)
            if training:
                check_trains(server, training.lora_rank, settings.max_tokens)
    if training and training.lora_rank:
        served_rank(training.lora_rank)
    elif training:
        from tracegym.engine.vllm.publishing import check_can_send

        check_can_send()


def command_words(settings: AgentSettings) -> list[str]:
    try:
        words = shlex.split(settings.vllm_command)
    except ValueError as error:
        raise InputError(f"vllm_command cannot be read: {error}. Check its quotes.") from error
    if not words or "\0" in settings.vllm_command:
        raise InputError("vllm_command names no program. Write it as: vllm serve")
    for word in words:
        if variable := _SECRETS.get(word.partition("=")[0].replace("_", "-")):
            raise InputError(
                f"vllm_command is stored with the run, so it may hold no key. Put the key in {variable}."
            )
    return words


def program_of(words: list[str]) -> str:
    if not (found := shutil.which(Path(words[0]).expanduser() if words[0].startswith("~/") else words[0])):
        raise InputError(
            f"There is no program {words[0]!r} to start vLLM with. Install vLLM in an environment of its "
            "own, and name its program, as in vllm_command: /opt/vllm/bin/vllm serve"
        )
    return str(found)
