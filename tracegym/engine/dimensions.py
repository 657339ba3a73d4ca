"""The dimensions of a model that decide its memory: its heads, its recurrent state and its context."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Heads(NamedTuple):
    """Of one attention layer."""

    queries: int
    keys: int
    size: int


def heads_of(config: Any) -> Heads:
    """From a text config, or from one layer's where the layers differ."""
    queries = getattr(config, "num_attention_heads", None) or 1
    keys = getattr(config, "num_key_value_heads", None) or queries
    return Heads(queries, keys, getattr(config, "head_dim", None) or config.hidden_size // queries)


def layer_config(config: Any, index: int) -> Any:
    return config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config


@dataclass(frozen=True)
class Recurrence:
    """A gated delta rule, with a state of key x value numbers for each head, after a short convolution."""

    heads: int
    key: int
    value: int
    channels: int
    kernel: int

    def state(self, itemsize: int) -> int:
        """The bytes that one layer carries from token to token."""
        return 4 * self.heads * self.key * self.value + itemsize * self.channels * self.kernel

    @property
    def terms(self) -> int:
        """The bytes of a token's fp32 terms while its slab is computed, for chunks of 64."""
        each = 4 * self.key + 6 * self.value + 8 * 64 + 2 * self.key * self.value // 64
        return 4 * (self.heads * each + 4 * self.channels)


def context_of(config: Any) -> int:
    """The most tokens that a model with this config takes."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the rotations change, for every sequence in the pass and not for cached keys.
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None) or 1 << 20
