"""Refuses `vllm` settings that cannot work, before any weights are loaded."""

from tracegym.core.errors import InputError
from tracegym.core.registry import registry
from tracegym.core.settings import GRPOSettings, RoundSettings, SamplerSettings
from tracegym.engine.vllm.settings import command_words, program_of, read_urls, served_rank

START = "start"


def check_settings(settings: SamplerSettings, training: RoundSettings | None = None) -> None:
    """What is wrong on any machine."""
    command_words(settings.vllm_command)
    if settings.vllm not in (None, START):
        if "/" not in settings.vllm and "@" not in settings.vllm:
            raise InputError(
                "vllm is neither start nor a URL, such as http://localhost:8000. Give one of them."
            )
        read_urls(settings.vllm)
    if training is None:
        return
    overlapping = isinstance(training, GRPOSettings) and training.overlap == "on"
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


def check_machine(
    name: str, settings: SamplerSettings, training: RoundSettings | None = None, max_tokens: int = 0
) -> None:
    """What is wrong here: no such program, too few GPUs, or a server that is not as it must be.

    A server for training must have room for more than the `max_tokens` of a reply.
    """
    registry().load("model", "vllm")  # names the extra to install
    from tracegym.engine.vllm.client import Server
    from tracegym.engine.vllm.launch import devices_for
    from tracegym.engine.vllm.probes import check_serves, check_trains

    if settings.vllm == START:
        program_of(command_words(settings.vllm_command))
        devices_for(settings, training)
    else:
        for server in map(Server, read_urls(settings.vllm or "")):
            check_serves(server, name, settings.context)
            if training:
                check_trains(server, training.lora_rank, max_tokens)
    if training and training.lora_rank:
        served_rank(training.lora_rank)
    elif training:
        from tracegym.engine.vllm.publishing import check_can_send

        check_can_send()
