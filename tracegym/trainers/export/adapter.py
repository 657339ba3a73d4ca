"""Recovers the LoRA of a checkpoint from its merged weights.

Each stage added a product of low rank, so W - W_base has at most the sum of their ranks, and its
truncated SVD is one LoRA that equals all of them. The output rows of control tokens that a base model had
never seen were replaced, and go with it as PEFT's trainable tokens.
"""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tracegym.core.errors import InputError
from tracegym.core.system.progress import note, progress
from tracegym.engine.networks import load_weights

#: A chat template has fewer control tokens than this.
_MOST_ROWS = 16


def write_adapter(folder: Path, base_model: str, rank: int, out: Path, shared_base: str) -> None:
    """Raises InputError unless the base model plus the adapter is the checkpoint, to fp32's rounding.

    `shared_base` is the name by which the adapter's config knows the base model.
    """
    as_stored: Any = "auto"
    try:
        base, _ = load_weights(base_model, torch.device("cpu"), as_stored)
    except InputError as error:
        raise InputError(f"The base model is needed. If it has moved, give it as --base. {error}") from error
    trained, _ = load_weights(str(folder), torch.device("cpu"), torch.float32)
    before = {name: each.detach() for name, each in base.named_parameters()}
    after = {name: each.detach() for name, each in trained.named_parameters()}
    if [(name, each.shape) for name, each in before.items()] != [
        (name, each.shape) for name, each in after.items()
    ]:
        raise _mismatch(base_model, "its layers")
    stored, embedding = (each.get_input_embeddings().weight.detach().float() for each in (base, trained))
    if len(_changed_rows(stored.bfloat16(), embedding)) <= _MOST_ROWS < len(_changed_rows(stored, embedding)):
        note("It was trained on the base model in bf16. Load the base model so.")
        before = {name: each.bfloat16() for name, each in before.items()}

    layers = {
        name: each for name, each in trained.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)
    }
    tensors, targets, tokens = {}, [], {}
    head = next(
        name for name, each in after.items() if each.is_set_to(trained.get_output_embeddings().weight)
    )
    if 0 < len(rows := _changed_rows(before[head], after[head])) <= _MOST_ROWS:
        tokens[layer := head.removesuffix(".weight")] = rows
        tensors[f"base_model.model.{layer}.token_adapter.trainable_tokens_delta"] = after.pop(head)[rows]
        note("The adapter holds new rows for control tokens. vLLM needs an export without --adapter.")
    with progress("Recovering the LoRA", len(after)) as advance:
        for name, weight in after.items():
            if (change := weight - before[name].float()).any():
                layer = name.removesuffix(".weight")
                change = change.T if isinstance(layers.get(layer), Conv1D) else change
                if layer not in layers or (factors := _factors(change, rank, weight)) is None:
                    raise _mismatch(base_model, name)
                targets.append(layer)
                for letter, factor in zip("BA", factors, strict=True):
                    tensors[f"base_model.model.{layer}.lora_{letter}.weight"] = factor.contiguous()
            advance("")
    if not targets:
        raise InputError(f"{folder} has the very weights of {base_model}, so there is no adapter to write.")
    short = {name.rpartition(".")[2] for name in targets}
    whole = {name for name in layers if name.rpartition(".")[2] in short} == set(targets)
    LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=sorted(short) if whole else targets,
        trainable_token_indices=tokens or None,
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
        task_type="CAUSAL_LM",
        base_model_name_or_path=shared_base,
        inference_mode=True,
    ).save_pretrained(str(out))
    save_file(tensors, out / "adapter_model.safetensors", metadata={"format": "pt"})


def _changed_rows(before: Tensor, after: Tensor) -> list[int]:
    return (before.float() != after).any(dim=1).nonzero().flatten().tolist()


def _factors(change: Tensor, rank: int, weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """B and A with B·A = change, or None if it has a higher rank."""
    if not change.isfinite().all():
        return None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        left, values, right = torch.svd_lowrank(change, q=min(rank + 8, *change.shape), niter=2)
    roots, missing = values[:rank].sqrt(), max(rank - len(values), 0)
    up, down = (torch.nn.functional.pad(each[:, :rank] * roots, (0, missing)) for each in (left, right))
    rounding = 4 * torch.finfo(torch.float32).eps * weight.norm()
    return (up, down.T) if (up @ down.T - change).norm() <= rounding + 1e-4 * change.norm() else None


def _mismatch(base_model: str, where: str) -> InputError:
    return InputError(
        f"The checkpoint differs from {base_model} in {where} by more than its LoRA can explain. Give the "
        "model that was trained, in the same revision, as --base, or leave out --adapter for merged weights."
    )
