"""The tensors that one tree's forward pass leaves for its backward pass, counted in bytes."""

from dataclasses import dataclass, replace

from tracegym.app.planning.shape import Layer, Shape
from tracegym.plugins.models.hf.blocks import MAX_QUERIES
from tracegym.plugins.models.hf.chunks import SLAB_TOKENS
from tracegym.trainers.head import CHUNK_BYTES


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
        short, long = (replace(self, nodes=count, depth=count) for count in (32, 64))
        each = sum(long.kept(layer) - short.kept(layer) for layer in self.shape.layers) // 32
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
            logits = min(logits, CHUNK_BYTES[self._kind])
        if self.lora_rank and shape.plain_head:
            return rows + 2 * logits + 8 * self.nodes * shape.hidden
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
