"""What the trainer holds on one device, by the choices that `Policy` makes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tracegym.core.settings import TrainSettings
from tracegym.engine.tree.blocks import MAX_QUERIES
from tracegym.engine.tree.chunks import SLAB_TOKENS
from tracegym.pipeline.planning.devices import Device
from tracegym.pipeline.planning.shape import Layer, Shape
from tracegym.trainers.network import budget
from tracegym.trainers.network.head import chunk_rows

#: Bytes for a weight in NF4: four bits, a byte of scale for every 64, and a float for every 256 of those.
_NF4 = 1 / 2 + 1 / 64 + 4 / (64 * 256)
#: An allowance for Python with torch, transformers, TRL and a tokenizer.
PROCESS_BYTES = 700_000_000
#: Allowances for CUDA's context and kernels, and for the share of tensors that its allocator wastes.
_CUDA_BYTES, _WASTE = 1_000_000_000, 0.05
#: On CPU, glibc's heap is left with holes between the activations, of about this share of their size.
_HOLES = 0.5


@dataclass(frozen=True)
class Pass:
    """A tree of `nodes` tokens, whose longest path has `depth`."""

    shape: Shape
    nodes: int
    depth: int
    #: cuda, mps or cpu.
    device: str
    #: The bytes of a number in products, and in the weights and between layers.
    compute: int
    held: int
    #: 0 for full weights.
    lora_rank: int
    #: Whether frozen layers take the fast paths.
    fused: bool = False

    def peak(self, recomputed: int) -> int:
        """The first layers keep only their inputs. Each is computed again once the later ones are freed."""
        layers, between = self.shape.layers, self.nodes * self.shape.hidden * self.held
        kept = {layer: self.kept(layer) for layer in set(layers)}
        held, most = self._masks(), 0
        for at, layer in enumerate(layers):
            most = max(most, held + kept[layer] + self.passing(layer))
            held += between if at < recomputed else kept[layer]
        return max(most, held + self.head())

    @property
    def token_bytes(self) -> int:
        """What each further token keeps, as the trainer measures it on short passes."""
        passes = (replace(self, nodes=count, depth=count) for count in budget.PROBE_LENGTHS)
        each = budget.bytes_per_token(*(sum(map(probe.kept, self.shape.layers)) for probe in passes))
        return each + (0 if self.shape.plain_head else 8 * self.shape.vocabulary)

    def kept(self, layer: Layer) -> int:
        shape, c = self.shape, self.compute
        fast_norms = self.device == "cuda" and c == self.held
        norms = layer.normed * (c if fast_norms else 4 if self.lora_rank else 8)
        inputs = sum(width for width, _ in layer.linears)
        if self.fused or c == 4:  # otherwise autocast makes each linear layer a copy of its own
            inputs -= shape.hidden * max(sum(width == shape.hidden for width, _ in layer.linears) - 3, 0)
        inputs += shape.inner * bool(shape.experts) + self.lora_rank * len(layer.linears)
        each = norms + c * (inputs + (1 if self.fused and shape.gated else 3) * shape.inner)
        casts = c * layer.linear_parameters if self.lora_rank and c < self.held and not self.fused else 0
        if layer.kind == "recurrent" and (rule := shape.recurrence):
            each += c * (rule.channels + rule.heads * rule.value) if shape.branches else rule.terms
            return self.nodes * each + casts
        return self.nodes * each + self._attention() + casts

    def passing(self, layer: Layer) -> int:
        """The gradients in flight inside one layer."""
        shape, c = self.shape, self.compute
        inner = self.nodes * shape.inner * (3 * c if self.fused else 3 * c + 4)
        if layer.kind == "recurrent" and (rule := shape.recurrence):
            slab = min(self.nodes, SLAB_TOKENS[self._kind]) * rule.terms
            inner = max(inner, slab + self.nodes * c * (2 * rule.channels - 2 * shape.inner))
        return inner + self.nodes * 2 * self.held * shape.hidden

    def head(self) -> int:
        """With every token a target. Logits come a chunk at a time, unless the model caps or scales them."""
        shape, logits = self.shape, 4 * self.nodes * self.shape.vocabulary
        rows = self.nodes * shape.hidden * (4 + 2 * self.held)
        if shape.plain_head:
            logits = min(
                logits, 4 * shape.vocabulary * chunk_rows(shape.vocabulary, on_cpu=self.device == "cpu")
            )
        if self.lora_rank and shape.plain_head:
            return rows + logits * self.compute // 2 + 8 * self.nodes * shape.hidden
        return rows + 3 * logits + (0 if self.lora_rank else 4 * shape.vocabulary * shape.hidden)

    def _attention(self) -> int:
        shape, c = self.shape, self.compute
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        if shape.config._attn_implementation == "eager" and not shape.branches:
            return 4 * c * self.nodes * queries + (4 + c) * shape.heads * self.nodes**2
        if not shape.branches:
            return 2 * c * self.nodes * (queries + keys)
        # Its output is the next product's input, and is counted there unless that makes a copy.
        return c * self.nodes * (queries * (1 if self.fused or c == 4 else 2) + 2 * keys)

    def _masks(self) -> int:
        """On CPU, one set is kept for all layers."""
        shape = self.shape
        if not shape.branches:
            return self.nodes**2 if (shape.window or self.nodes) < self.nodes else 0
        if self.device != "cpu":
            return 0
        # The pairs of a query and a key that its block sees, with every branch at the deep end.
        path = min(self.nodes, self.depth)
        pairs = path * (path + min(MAX_QUERIES["cpu"], self.nodes)) // 2 + (self.nodes - path) * path
        kinds = len({layer.kind for layer in shape.layers} - {"recurrent"})
        return pairs * kinds * self.compute * shape.heads // shape.kv_heads

    @property
    def _kind(self) -> str:
        return "cpu" if self.device == "cpu" else "gpu"


def overhead(device: Device, tensors: int = 0, activations: int = 0) -> int:
    if device.kind == "cuda":
        return _CUDA_BYTES + int(_WASTE * tensors)
    return PROCESS_BYTES + int(_HOLES * activations) * (device.kind == "cpu")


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
        shape, device = self.shape, self.device
        free = max(self.room - self.weights - overhead(device), 0)
        trained = 4 * self.trained // self.shards
        memory = budget.Memory(device.kind == "cuda", device.memory, free, self.weights, trained)
        activations = budget.Activations(
            self.casts, self._pass(1, 1).token_bytes, len(shape.layers), shape.plain_head and shape.branches
        )
        return budget.tree_budget(self.settings, memory, activations).kept(prompt)

    def _pass(self, nodes: int, depth: int) -> Pass:
        rank = self.settings.lora_rank
        return Pass(self.shape, nodes, depth, self.device.kind, self.compute, self.held, rank, self._fused)
