"""The `vllm` settings: an `hf:` model is sampled on the user's servers, or on one started for the stage."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from tracegym.core.errors import warn
from tracegym.core.settings import RoundSettings, SamplerSettings
from tracegym.engine.vllm.checks import START, check_machine, check_settings
from tracegym.engine.vllm.settings import read_urls

if TYPE_CHECKING:
    from tracegym.engine.vllm.model import VLLMModel

_OTHER_TYPE = re.compile(r"--dtype\W+(float|half)")


@contextmanager
def served(
    name: str, settings: SamplerSettings, training: RoundSettings | None = None, max_tokens: int = 0
) -> Iterator["VLLMModel"]:
    """The model with this id or folder, on the servers that `settings.vllm` gives."""
    check_settings(settings, training)
    check_machine(name, settings, training, max_tokens)
    import torch

    from tracegym.engine.rounding import needs_rounding
    from tracegym.engine.vllm.client import Server
    from tracegym.engine.vllm.launch import launch_for, started
    from tracegym.engine.vllm.model import VLLMModel
    from tracegym.engine.vllm.probes import check_trains
    from tracegym.engine.vllm.weights import weights_to_serve

    with ExitStack() as stack:
        if settings.vllm == START:
            in_bf16 = not _OTHER_TYPE.search(settings.vllm_command)
            weights = stack.enter_context(weights_to_serve(name, in_bf16=in_bf16))
            launch = launch_for(name, weights, settings, training)
            servers = [stack.enter_context(started(launch))]
            servers[0].sleeps = bool(training) and not settings.vllm_gpus and launch.sleeps
            if training:  # vllm_command may have undone a flag
                check_trains(servers[0], training.lora_rank, 0)
        else:
            if needs_rounding(name, torch.bfloat16):
                warn(
                    f"Without --dtype float32, your server rounds away part of what {name} has learnt. "
                    "A server that tracegym starts does not."
                )
            servers = [Server(url) for url in read_urls(settings.vllm or "")]
        yield VLLMModel(servers, name, f"hf:{name}")
