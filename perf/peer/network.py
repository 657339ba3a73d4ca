"""The peer's copy of the model, the settings that both its trainers share, and how they are watched."""

from typing import Any

import datasets
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from transformers.utils import logging

from perf.machine import DTYPES, Machine, clock, fix_weights
from tracegym.core.chat import ChatFormat
from tracegym.core.settings import TrainSettings


def load(name: str, settings: TrainSettings, machine: Machine, fixed_weights: bool) -> tuple[Any, Any]:
    """A stock network with PEFT's LoRA, and its tokenizer with the template that tracegym would use."""
    torch.set_num_threads(machine.threads)
    datasets.disable_progress_bars()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(name)
    ChatFormat(tokenizer)  # puts the fallback template on a tokenizer whose own cannot render tools
    config = AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith("dropout")})  # as in tracegym
    dtype = DTYPES[settings.precision]
    network = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=dtype, use_kernels=False)
    return with_lora(network.to(machine.device), settings, fixed_weights), tokenizer


def with_lora(network: Any, settings: TrainSettings, fixed_weights: bool) -> Any:
    rank, alpha = settings.lora_rank, settings.lora_scale * settings.lora_rank
    lora = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    network = get_peft_model(network, lora)
    if fixed_weights:
        fix_weights(each for each in network.parameters() if each.requires_grad)
    return network


def shared_options(machine: Machine, scratch: str, settings: TrainSettings) -> dict[str, Any]:
    return {
        "output_dir": scratch,
        "seed": settings.seed,
        "use_cpu": machine.device == "cpu",
        "bf16": settings.precision == "bf16",
        "adam_beta2": 0.95,
        # Two defaults that cost time here: a second forward pass, and padding that only cuDNN gains from.
        "activation_checkpointing": False,
        "pad_to_multiple_of": "auto" if machine.device == "cuda" else None,
        "dataloader_pin_memory": machine.device == "cuda",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class Watch(TrainerCallback):  # type: ignore[misc]
    """Counts the tokens fed to the network, and keeps each update's time and log."""

    def __init__(self, trainer: Any) -> None:
        self.tokens, self.step_began = 0, 0.0
        self.seconds: list[float] = []
        self.logs: list[dict[str, float]] = []
        trainer.model.get_input_embeddings().register_forward_pre_hook(self._count)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(self)

    def _count(self, module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        self.tokens += inputs[0].numel()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step_began = clock()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(clock() - self.step_began)

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.logs.append({name: float(logs[name]) for name in ("loss", "grad_norm")})
