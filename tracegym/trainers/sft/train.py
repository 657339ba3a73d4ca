"""Supervised fine-tuning on TRL's `SFTTrainer`, with each batch as prefix trees.

With several processes a loop of our own replaces TRL's, which would deal out rows and not tokens.
"""

import copy
import hashlib
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback, get_linear_schedule_with_warmup
from trl import SFTConfig, SFTTrainer

from tracegym.core.checkpoint import Stage
from tracegym.core.errors import InputError
from tracegym.core.overlap import marks_of
from tracegym.core.settings import SFTSettings
from tracegym.core.system.progress import note, progress
from tracegym.core.trajectory import Trajectory
from tracegym.trainers.cross_entropy import backward, cross_entropy, pack_batch
from tracegym.trainers.examples import WhyNot, sha256_of
from tracegym.trainers.journal import Journal
from tracegym.trainers.network.loading import within_memory
from tracegym.trainers.policy import Policy, check_finite
from tracegym.trainers.sft.dataset import SFTDataset
from tracegym.trainers.sft.preparation import prepare_dataset
from tracegym.trainers.trees import Tree


@within_memory()
def train(
    policy: Policy,
    trajectories: Iterable[Trajectory],
    settings: SFTSettings,
    why_not: WhyNot | None = None,
    *,
    journal: Journal | None = None,
) -> Stage:
    """Teach the policy every step of the trajectories. The loss is the mean over a batch's reply tokens."""
    dataset, report = prepare_dataset(policy, trajectories, settings, why_not)
    note(report.text())
    dropped = {reason: amount.steps for reason, amount in dataset.known.dropped.items()}
    if not dataset.known.groups:
        counts = "; ".join(f"{count} {reason}" for reason, count in dropped.items() if count)
        raise InputError(
            f"Nothing is left to train on. Dropped: {counts or 'nothing, as no step was given'}."
        )
    journal, optimiser = journal or Journal(), policy.optimiser()
    optimiser.param_groups[0].update(lr=settings.peak_rate, initial_lr=settings.peak_rate)
    state = journal.restore(policy, optimiser) or {"history": [], "digest": ""}
    if left := report.updates - len(state["history"]):
        with policy.model.updating(), progress("SFT", left) as advance:

            def record(metrics: dict[str, float]) -> None:
                state["history"].append(metrics)
                journal.report("sft", len(state["history"]), metrics)
                journal.save(policy, optimiser, lambda: state)
                advance(f"loss {metrics['loss']:.3f}")

            if policy.processes > 1:
                _train_distributed(_Batches(policy, dataset, settings, optimiser, state), record)
            else:
                with tempfile.TemporaryDirectory() as scratch, _unchanged_by_trl(policy.network):
                    trainer = TreeSFTTrainer(policy, dataset, settings, scratch, optimiser, state)
                    trainer.add_callback(_Report(record))
                    trainer.train()
    data = {
        "trajectories": report.kept.trajectories,
        "steps": report.kept.steps,
        "reply_tokens": report.kept.reply_tokens,
        "dropped": dropped,
        "left_out": {reason: amount.trajectories for reason, amount in dataset.known.left_out.items()},
        "sha256": state["digest"] if dataset.sampled else dataset.known.sha256,
        "report": report.model_dump(),
        **marks_of(dataset.tasks()),
    }
    return Stage(name="sft", settings=settings.model_dump(), data=data, history=state["history"])


class _Batches:
    """The batches that are left after the updates that `saved` has, and the learning rate's schedule."""

    def __init__(
        self,
        policy: Policy,
        dataset: SFTDataset,
        settings: SFTSettings,
        optimiser: torch.optim.Optimizer,
        saved: dict[str, Any],
    ) -> None:
        self.policy, self._dataset, self._saved = policy, dataset, saved
        batches, done = _shuffled_batches(len(dataset), settings), len(saved["history"])
        warm_up = math.ceil(0.05 * len(batches)) if len(batches) > 1 else 0
        self.schedule = get_linear_schedule_with_warmup(optimiser, warm_up, len(batches), last_epoch=done - 1)
        self.left = batches[done:]

    def trees(self, runs: Sequence[int]) -> list[Tree]:
        return pack_batch(self.policy, [self._dataset[run] for run in runs])

    def hashed(self, trees: list[Tree]) -> list[Tree]:
        """Count them into the hash of a streamed store. Apart from `trees`, which a loader calls ahead."""
        if self._dataset.sampled:
            read = sha256_of(example for tree in trees for example in tree.examples)
            self._saved["digest"] = hashlib.sha256(f"{self._saved['digest']}{read}".encode()).hexdigest()
        return trees


def _shuffled_batches(count: int, settings: SFTSettings) -> list[list[int]]:
    """The runs of each update, in the order that TRL would take them."""
    streams = (torch.Generator().manual_seed(settings.seed + epoch) for epoch in range(settings.epochs))
    orders = (torch.randperm(count, generator=each) for each in streams)
    return [batch.tolist() for order in orders for batch in order.split(settings.batch_size)]


def _train_distributed(batches: _Batches, record: Callable[[dict[str, float]], None]) -> None:
    """TRL would deal rows to the ranks. Here a row is a whole update, and its trees are dealt by tokens."""
    for runs in batches.left:
        loss = backward(batches.policy, batches.hashed(batches.trees(runs)))
        rate = batches.schedule.get_last_lr()[0]
        norm = batches.policy.step(batches.schedule.optimizer)
        batches.schedule.step()
        record({"loss": loss, "grad_norm": norm, "learning_rate": rate})


class _OneDeviceConfig(SFTConfig):  # type: ignore[misc]
    @property
    def n_gpu(self) -> int:
        """With several GPUs in sight, `Trainer` would reach for DataParallel, which TRL refuses."""
        return min(int(super().n_gpu), 1)


class TreeSFTTrainer(SFTTrainer):  # type: ignore[misc]
    """A row of its dataset is one update's runs, so it can begin after the updates that `saved` has."""

    def __init__(
        self,
        policy: Policy,
        dataset: SFTDataset,
        settings: SFTSettings,
        scratch: str,
        optimiser: torch.optim.Optimizer,
        saved: dict[str, Any],
    ) -> None:
        self._policy, self._batches = policy, _Batches(policy, dataset, settings, optimiser, saved)
        config = _OneDeviceConfig(
            output_dir=scratch,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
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
            train_dataset=Dataset.from_dict({"runs": self._batches.left}),
            optimizers=(optimiser, self._batches.schedule),
            data_collator=self._collate,
            processing_class=copy.deepcopy(policy.model.tokenizer),
        )
        self.remove_callback(PrinterCallback)

    def _collate(self, rows: list[dict[str, list[int]]]) -> dict[str, list[Tree]]:
        return {"trees": self._batches.trees(rows[0]["runs"])}

    def compute_loss(self, model: Any, inputs: dict[str, Tree], *_: Any, **__: Any) -> Tensor:
        return cross_entropy(self._policy, inputs["tree"])

    def training_step(self, model: Any, inputs: dict[str, list[Tree]], *args: Any, **kwargs: Any) -> Tensor:
        """One backward pass for each tree, so that only one tree's activations are held."""
        step, trees = super().training_step, self._batches.hashed(inputs["trees"])
        loss = torch.zeros((), device=self._policy.network.device)
        for tree in trees:
            with self._policy.model.cores.shared():
                loss = loss + step(model, {"tree": tree}, *args, **kwargs)
        check_finite(loss.item())
        return loss

    def _send_telemetry(self) -> None:
        """TRL would report each run to huggingface.co. Training here contacts nobody."""


class _Report(TrainerCallback):  # type: ignore[misc]
    def __init__(self, record: Callable[[dict[str, float]], None]) -> None:
        self._record = record

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self._record({name: float(logs[name]) for name in ("loss", "grad_norm", "learning_rate")})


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
