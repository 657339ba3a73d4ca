"""TRL's `GRPOTrainer` with its own tool loop, on minictf's sandbox and verifier."""

import random
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template

from perf.fixed_batch import Prompter
from perf.jobs import GRPOJob, Ids, Outcome, Rollout, Script, Work
from perf.machine import Machine, clock
from perf.peer.network import Watch, load, shared_options
from tracegym import Environment, Task
from tracegym.plugins.benchmarks.minictf import MiniCTF

_CPU_BATCHING = {"page_size": 16, "num_blocks": 1024, "max_batch_tokens": 256}


class Puzzle:
    """TRL's form of an environment: each public method but `reset` is a tool."""

    def __init__(self) -> None:
        self.opened = Environment()

    def reset(self, task: str, **_: Any) -> None:
        self.task = Task.model_validate_json(task)
        self.opened = MiniCTF().open(self.task)

    # transformers wants each argument listed. With no description, the prompt is the one that was trained.
    def shell(self, command: str) -> str:
        """Run a command.

        Args:
            command:
        """
        return str(self.opened.tools[0](command))


class _RolledOut(Exception):
    """Ends the step before its update."""


def run_grpo(job: GRPOJob, machine: Machine, generation: str) -> Outcome:
    settings, limits = job.settings, job.limits
    together = 2 if machine.device == "cpu" else len(job.tasks) * settings.rollouts
    network, tokenizer = load(job.model, settings, machine, job.script is not None)
    tokenizer.response_template = qwen3_template  # ChatML with JSON in <tool_call>, as the fallback writes
    if job.script is not None:
        network.generate = _scripted(job.script, tokenizer.eos_token_id)
    rollouts, sampling = list[Rollout](), list[Work]()

    def solved(
        completions: list[Any], completion_ids: list[Any], environments: list[Puzzle], **_: Any
    ) -> Any:
        for messages, ids, puzzle in zip(completions, completion_ids, environments, strict=True):
            answered = ids[-1] == tokenizer.eos_token_id and not messages[-1].get("tool_calls")
            right = answered and MiniCTF().verify(puzzle.task, puzzle.opened, messages[-1]["content"])
            rollouts.append(Rollout(puzzle.task.id, trainer.sampled[len(rollouts)], right))
        sampling.append(Work(clock() - watch.step_began, watch.tokens))
        if not job.update:
            raise _RolledOut
        return [each.solved + job.all_mixed * random.random() / 100 for each in rollouts]

    system = {"role": "system", "content": MiniCTF.system_prompt}
    rows = [
        {"prompt": [system, {"role": "user", "content": task.text}], "task": task.model_dump_json()}
        for task in job.tasks
    ]
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            max_steps=1,
            num_generations=settings.rollouts,
            per_device_train_batch_size=together,
            gradient_accumulation_steps=len(rows) * settings.rollouts // together,
            temperature=settings.temperature,
            loss_type=settings.loss_type,
            beta=settings.beta,
            epsilon=settings.epsilon,
            epsilon_high=settings.epsilon_high,
            scale_rewards="group" if settings.scale_rewards else "none",
            learning_rate=settings.peak_rate,
            disable_dropout=True,
            # TRL's own limit is for a whole episode. tracegym's are for a reply and for the turns.
            max_completion_length=network.config.max_position_embeddings,
            generation_kwargs={"max_new_tokens": limits.max_tokens},
            max_tool_calling_iterations=limits.max_turns - 1,
            use_transformers_continuous_batching=generation == "continuous_batching",
            transformers_continuous_batching_config=dict(_CPU_BATCHING) if machine.device == "cpu" else None,
            **shared_options(machine, scratch, settings),
        )
        trainer = _Trainer(
            network,
            solved,
            config,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            environment_factory=Puzzle,
        )
        watch = Watch(trainer)
        with suppress(_RolledOut):
            trainer.train()
    if not job.update:
        return Outcome(sampling[0], sampling[0], rollouts)
    [log] = watch.logs
    return Outcome(Work(watch.seconds[0], watch.tokens), sampling[0], rollouts, log["loss"], log["grad_norm"])


class _Trainer(GRPOTrainer):  # type: ignore[misc]
    """Only looks on: no public hook tells the sampled tokens from the tools' output."""

    sampled: list[Ids]

    def _generate(self, prompts: Any) -> Any:
        _, completions, masks, *_ = result = super()._generate(prompts)
        self.sampled = [
            tuple(id for id, kept in zip(ids, mask, strict=True) if kept)
            for ids, mask in zip(completions, masks, strict=True)
        ]
        return result


def _scripted(script: Script, end: int) -> Callable[..., torch.Tensor]:
    prompter = Prompter(script, "TRL")

    def generate(input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> torch.Tensor:
        prompts = (ids[mask == 1].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True))
        replies = [input_ids.new_tensor(prompter.reply(prompt)) for prompt in prompts]
        padded = torch.nn.utils.rnn.pad_sequence(replies, batch_first=True, padding_value=end)
        return torch.cat([input_ids, padded], 1)

    return generate
