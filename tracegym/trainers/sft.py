"""Supervised fine-tuning on TRL's `SFTTrainer`, with each batch as prefix trees."""

import copy
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from tracegym.core.checkpoint import Stage
from tracegym.core.errors import InputError, TracegymError
from tracegym.core.progress import Advance, note, progress
from tracegym.core.registry import registry
from tracegym.core.training import SFTSettings
from tracegym.core.trajectory import Trajectory
from tracegym.trainers.examples import WhyNot
from tracegym.trainers.policy import Policy, per_token
from tracegym.trainers.survey import survey
from tracegym.trainers.trees import Example, Tree


def train(
    policy: Policy, trajectories: Iterable[Trajectory], settings: SFTSettings, why_not: WhyNot | None = None
) -> Stage:
    """Teach the policy every step of the trajectories. The loss is the mean over a batch's reply tokens."""
    examples, report = survey(policy, trajectories, settings, why_not)
    note(report.text())
    dropped = {reason: amount.steps for reason, amount in examples.dropped.items()}
    if not examples.groups:
        counts = "; ".join(f"{count} {reason}" for reason, count in dropped.items() if count)
        raise InputError(
            f"Nothing is left to train on. Dropped: {counts or 'nothing, as no step was given'}."
        )
    history: list[dict[str, float]] = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        policy.model.updating(),
        _unchanged_by_trl(policy.network),
        progress("SFT", report.updates) as advance,
    ):
        trainer = TreeSFTTrainer(policy, examples.groups, settings, scratch)
        trainer.add_callback(_Report(history, advance))
        trainer.train()
    data = {
        "trajectories": report.kept.trajectories,
        "steps": report.kept.steps,
        "reply_tokens": report.kept.reply_tokens,
        "dropped": dropped,
        "left_out": {reason: amount.trajectories for reason, amount in examples.left_out.items()},
        "sha256": examples.sha256,
        "report": report.model_dump(),
    }
    return Stage(name="sft", settings=settings.model_dump(), data=data, history=history)


class _OneDeviceConfig(SFTConfig):  # type: ignore[misc]
    @property
    def n_gpu(self) -> int:
        """With several GPUs in sight, `Trainer` would reach for DataParallel, which TRL refuses."""
        return min(int(super().n_gpu), 1)


class TreeSFTTrainer(SFTTrainer):  # type: ignore[misc]
    def __init__(
        self, policy: Policy, groups: list[list[Example]], settings: SFTSettings, scratch: str
    ) -> None:
        self._policy, self._groups = policy, groups
        config = _OneDeviceConfig(
            output_dir=scratch,
            per_device_train_batch_size=settings.batch_size,
            num_train_epochs=settings.epochs,
            learning_rate=settings.peak_rate,
            warmup_steps=0.05 if len(groups) * settings.epochs > settings.batch_size else 0,
            adam_beta2=0.95,
            seed=settings.seed,
            use_cpu=policy.network.device.type == "cpu",
            # The policy sees to precision and checkpointing, and the collator to the data.
            bf16=False,
            activation_checkpointing=False,
            dataset_kwargs={"skip_prepare_dataset": True},
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        super().__init__(
            model=policy.lora or policy.network,
            args=config,
            train_dataset=Dataset.from_dict({"group": list(range(len(groups)))}),
            data_collator=self._collate,
            processing_class=copy.deepcopy(policy.model.tokenizer),
        )
        self.remove_callback(PrinterCallback)

    def _collate(self, rows: list[dict[str, int]]) -> dict[str, list[Tree]]:
        """TRL's count of a batch's tokens is wrong for a tree, so the denominator is fixed here."""
        examples = [example for row in rows for example in self._groups[row["group"]]]
        weight = 1 / sum(len(example.completion) for example in examples)
        return {"trees": self._policy.pack([replace(example, weight=weight) for example in examples])}

    def compute_loss(self, model: Any, inputs: dict[str, Tree], *_: Any, **__: Any) -> Tensor:
        logprobs = self._policy.logprobs(inputs["tree"])
        return -(logprobs * per_token(inputs["tree"], "weight", logprobs)).sum()

    def training_step(self, model: Any, inputs: dict[str, list[Tree]], *args: Any, **kwargs: Any) -> Tensor:
        """One backward pass for each tree, so that only one tree's activations are held."""
        step = super().training_step
        loss = torch.stack([step(model, {"tree": tree}, *args, **kwargs) for tree in inputs["trees"]]).sum()
        if not loss.isfinite():
            raise TracegymError("The loss is no longer finite. Lower --learning-rate.")
        return loss

    def _send_telemetry(self) -> None:
        """TRL would report each run to huggingface.co. Training here contacts nobody."""


class _Report(TrainerCallback):  # type: ignore[misc]
    def __init__(self, history: list[dict[str, float]], advance: Advance) -> None:
        self._history, self._advance = history, advance

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            metrics = {name: float(logs[name]) for name in ("loss", "grad_norm", "learning_rate")}
            self._history.append(metrics)
            registry().emit("train_step", trainer="sft", step=state.global_step, metrics=metrics)
            self._advance(f"loss {metrics['loss']:.3f}")


@contextmanager
def _unchanged_by_trl(network: Any) -> Iterator[None]:
    """TRL gives the network a `forward` of its own and turns its cache off; neither may outlast training."""
    use_cache = getattr(network.config, "use_cache", True)
    try:
        yield
    finally:
        vars(network).pop("forward", None)
        network.config.use_cache = use_cache
        network.eval()
