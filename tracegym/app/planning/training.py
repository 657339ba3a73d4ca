"""What the trainer holds on one device, by the choices that `Policy` makes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracegym.app.planning.activations import Pass
from tracegym.app.planning.devices import Device
from tracegym.app.planning.shape import Shape
from tracegym.core.training import TrainSettings
from tracegym.trainers import budget

#: Bytes for a weight in NF4: four bits, a byte of scale for every 64, and a float for every 256 of those.
_NF4 = 1 / 2 + 1 / 64 + 4 / (64 * 256)
#: An allowance for Python with torch, transformers, TRL and a tokenizer.
PROCESS_BYTES = 700_000_000
#: Allowances for CUDA's context and kernels, and for the share of tensors that its allocator wastes.
_CUDA_BYTES, _WASTE = 1_000_000_000, 0.05


def overhead(device: Device, tensors: int) -> int:
    return _CUDA_BYTES + int(_WASTE * tensors) if device.kind == "cuda" else PROCESS_BYTES


@dataclass(frozen=True)
class Trainer:
    shape: Shape
    device: Device
    settings: TrainSettings
    #: The memory that its process can have.
    room: int
    #: Whether a KL term needs the first weights.
    reference: bool = False

    @cached_property
    def compute(self) -> int:
        return {"auto": 2 if self.device.bf16 else 4, "bf16": 2, "fp32": 4}[self.settings.precision]

    @cached_property
    def held(self) -> int:
        """Trained weights are in fp32, and so are all on CPU."""
        return 4 if not self.settings.lora_rank or self.device.kind == "cpu" else self.compute

    @cached_property
    def weights(self) -> int:
        """Between passes."""
        quantised = self.shape.linear_parameters if self.settings.qlora else 0
        base = _NF4 * quantised + self.held * (self.shape.parameters - quantised)
        lora = 4 * self.trained if self.settings.lora_rank else 0
        return int(self.copies * base + lora) // self.shards

    @property
    def optimiser(self) -> int:
        """AdamW's two moments."""
        return 8 * self.trained // self.shards

    def update(self, tokens: int, sequences: int) -> dict[str, Any]:
        """The parts of an update on `sequences` of `tokens`, at the tree that takes most."""
        shape, kept = self.shape, self._kept_tokens(tokens)
        largest = kept * budget.stretch(len(shape.layers)) if shape.recomputes and shape.plain_head else kept
        trees = []
        # Past the budget, a tree is fullest just before one more layer is computed again.
        for size in {tokens, kept, largest} if shape.branches else {tokens, min(tokens, kept)}:
            nodes = min(size, tokens * sequences)
            share = budget.recomputed_share(nodes, kept) if shape.recomputes else 0
            recomputed = math.ceil(share * len(shape.layers))
            trees.append((self._pass(nodes, min(nodes, tokens)).peak(recomputed), nodes, recomputed))
        activations, nodes, recomputed = max(trees)
        gathered = 0 if self.settings.lora_rank else 4 * self._gathered
        return {
            "weights": self.weights + self._working_weights(),
            "gradients": 4 * self.trained // self.shards + gathered,
            "optimiser": self.optimiser,
            "activations": activations,
            "optional": activations - self._pass(tokens, tokens).peak(len(shape.layers) * shape.recomputes),
            "detail": f"The peak is a pass over {nodes:,} tokens, "
            f"with {recomputed} of {len(shape.layers)} layers computed twice to save memory.",
        }

    @property
    def casts(self) -> int:
        """Weights in the type of products. The CPU's fast path keeps them, and autocast does for a pass."""
        if self.compute == self.held or (self.settings.lora_rank and not self._fused):
            return 0
        return self.compute * (self.shape.linear_parameters + self.shape.vocabulary * self.shape.hidden)

    @cached_property
    def trained(self) -> int:
        widths = sum(sum(linear) for layer in self.shape.layers for linear in layer.linears)
        return self.settings.lora_rank * widths or self.shape.parameters

    @property
    def copies(self) -> int:
        """Of the network. With LoRA, the reference is the same one with its adapter off."""
        return 1 + (self.reference and not self.settings.lora_rank)

    @property
    def shards(self) -> int:
        return self.settings.gpus if self.settings.parallel == "fsdp" else 1

    @property
    def _fused(self) -> bool:
        able = self.device.fused or self.device.kind == "cuda"
        return able and bool(self.settings.lora_rank) and not self.settings.qlora

    @property
    def _gathered(self) -> int:
        """The parameters that FSDP makes whole at once: embeddings, head, a layer and the next one."""
        sizes = [layer.parameters for layer in self.shape.layers]
        return self.shape.parameters - sum(sizes) + 2 * max(sizes) if self.shards > 1 else 0

    def _working_weights(self) -> int:
        if self.settings.qlora:  # a matrix at a time is unpacked
            return self.held * max(a * b for layer in self.shape.layers for a, b in layer.linears)
        return self.compute * self._gathered if self.shards > 1 else self.casts

    def _kept_tokens(self, prompt: int) -> int:
        on_gpu, free = self.device.kind == "cuda", max(self.room - self.weights - overhead(self.device, 0), 0)
        if self.settings.deterministic:
            free = self.device.memory * 7 // 8 - self.weights if on_gpu else 0
        free -= self.casts + 12 * self.trained // self.shards
        shape = self.shape
        lean = bool(self.settings.lora_rank) and shape.plain_head and shape.branches and self.shards == 1
        most, usual = (
            budget.tokens_in(room, self._pass(1, 1).token_bytes, len(self.shape.layers))
            for room in (budget.activation_bytes(free, on_gpu, lean), budget.CPU_ACTIVATION_BYTES)
        )
        return most if on_gpu else min(most, max(usual, budget.PROMPTS_KEPT * prompt))

    def _pass(self, nodes: int, depth: int) -> Pass:
        rank = self.settings.lora_rank
        return Pass(self.shape, nodes, depth, self.device.kind, self.compute, self.held, rank, self._fused)
