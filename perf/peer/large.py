"""TRL's side of the large rows."""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft.helpers import disable_input_dtype_casting
from trl import GRPOConfig, GRPOTrainer

from perf.jobs import LargeJob, Outcome, Rollout, Work
from perf.machine import DTYPES, Machine, clock
from perf.peer.network import Watch, shared_options, with_lora
from perf.published import random_model


def _load(job: LargeJob, machine: Machine) -> tuple[Any, Any]:
    torch.set_num_threads(machine.threads)
    network, tokenizer = random_model(job.config, machine.device, DTYPES[job.settings.precision])
    return with_lora(network, job.settings, fixed_weights=True), tokenizer


def update(job: LargeJob, machine: Machine, together: int, every: int) -> list[Outcome] | None:
    """`GRPOTrainer`'s steps on rollouts that are handed to it. None if they do not fit."""
    (network, tokenizer), settings, groups = _load(job, machine), job.settings, iter(job.groups)

    def rollouts(*_: Any) -> dict[str, Any]:
        group = next(groups)
        prompts = [group.prompt] * len(group.replies)
        return {"prompt_ids": prompts, "completion_ids": group.replies, "logprobs": None}

    with tempfile.TemporaryDirectory() as scratch:
        recomputing = {
            "activation_checkpointing": True,
            "activation_checkpointing_kwargs": {"every_n_layers": every},
        }
        config = GRPOConfig(
            max_steps=len(job.groups),
            num_generations=settings.rollouts,
            per_device_train_batch_size=together,
            gradient_accumulation_steps=settings.rollouts // together,
            loss_type=settings.loss_type,
            learning_rate=settings.peak_rate,
            max_completion_length=job.config.max_position_embeddings,
            disable_dropout=True,
            **shared_options(machine, scratch, settings) | (recomputing if every else {}),
        )
        trainer = GRPOTrainer(
            network,
            lambda **_: job.groups[0].rewards,
            config,
            train_dataset=Dataset.from_list([{"prompt": str(at)} for at in range(len(job.groups))]),
            processing_class=tokenizer,
            rollout_func=rollouts,
        )
        watch = Watch(trainer)
        try:
            # Under autocast, PEFT's cast of each input to fp32 only costs time and memory.
            with disable_input_dtype_casting(network, active=settings.precision == "bf16"):
                trainer.train()
        except torch.OutOfMemoryError:
            return None
    return [
        Outcome(Work(seconds, watch.tokens // len(job.groups)), loss=log["loss"], grad_norm=log["grad_norm"])
        for seconds, log in zip(watch.seconds, watch.logs, strict=True)
    ]


def sample(job: LargeJob, machine: Machine) -> list[Outcome]:
    """With the LoRA merged, and without cuDNN's attention, which would build a graph for every length."""
    (network, tokenizer), outcomes = _load(job, machine), []
    network = network.merge_and_unload()
    torch.backends.cuda.enable_cudnn_sdp(False)
    for prompts, length in job.rounds:
        started, conversations = clock(), [[{"role": "user", "content": text}] for text in prompts]
        given = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_tensors="pt")
        made = network.generate(
            **given.to(machine.device), max_new_tokens=length, do_sample=True, top_k=0, pad_token_id=0
        )
        work, replies = Work(clock() - started, made.numel()), made[:, given["input_ids"].shape[1] :].tolist()
        rollouts = [Rollout(text, tuple(reply), False) for text, reply in zip(prompts, replies, strict=True)]
        outcomes.append(Outcome(work, rollouts=rollouts))
    torch.backends.cuda.enable_cudnn_sdp(True)
    return outcomes
