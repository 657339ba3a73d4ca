"""Attention over a prefix tree: each token sees its ancestors. The sampler and the trainers share it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tracegym.core.errors import TracegymError
from tracegym.core.trie import shared_length

NAME = "tracegym_tree"
#: Queries are taken a block at a time, each with its own ancestors, so cost follows the tree's paths.
_MAX_QUERIES = {"cpu": 256, "gpu": 512}
_MAX_KEPT_KEYS = 512
#: What one more block costs, in query-key pairs.
_CALL_COST = {"cpu": 3_000, "gpu": 500_000}

#: Given a layer's index and its new keys and values, returns those of all nodes: [nodes, heads, sizes].
Remember = Callable[[int, Tensor], Tensor]


class CannotBranch(TracegymError):
    """The architecture does something that tree attention would get wrong."""


class Layout(Protocol):
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]."""


@dataclass
class _Block:
    nodes: Tensor
    #: For each query and node, how many tokens back the node is; negative when it is not an ancestor.
    distance: Tensor
    masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, copies: int, dtype: torch.dtype) -> Tensor:
        if (window, copies) not in self.masks:
            hidden = self.distance < 0 if window is None else (self.distance < 0) | (self.distance >= window)
            hidden = hidden.repeat_interleave(copies, 0)
            self.masks[window, copies] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(
                hidden, -torch.inf
            )
        return self.masks[window, copies]


class TreeLayout:
    """Which nodes each token of a row sees.

    Each run is (path, count): the row's next `count` tokens are the last `count` nodes of that path
    from the root. Runs that share much of their path should be neighbours.
    """

    def __init__(
        self,
        runs: Sequence[tuple[list[int], int]],
        device: torch.device,
        remember: Remember | None = None,
    ) -> None:
        self.remember = remember
        #: The window that each attention layer has asked for.
        self.windows: list[int | None] = []
        self.blocks: list[_Block] = []
        pieces: list[tuple[list[int], int]] = []
        queries = keys = 0
        kind = "cpu" if device.type == "cpu" else "gpu"
        overhead, most = _CALL_COST[kind], _MAX_QUERIES[kind]
        for whole, total in runs:
            for start in range(len(whole) - total, len(whole), most):
                path = whole[: start + most]
                count = len(path) - start
                added = len(path) - (shared_length(path, pieces[-1][0]) if pieces else 0)
                apart = _cost(queries, keys) + _cost(count, len(path)) + overhead
                if pieces and (queries + count > most or _cost(queries + count, keys + added) > apart):
                    self.blocks.append(_block(pieces, device))
                    pieces, queries, keys, added = [], 0, 0, len(path)
                pieces.append((path, count))
                queries, keys = queries + count, keys + added
        if pieces:
            self.blocks.append(_block(pieces, device))

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        self.windows.append(window)
        heads, groups, size = query.shape[1], key.shape[1], key.shape[3]
        # One row for each node, so that a block's keys and values are gathered in one copy.
        known = torch.cat([key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)], 2)
        if self.remember is not None:
            known = self.remember(layer, known)
        # Heads that share keys are stacked as more queries, so the keys are not copied for each.
        stacked = query[0].to(value.dtype).unflatten(0, (groups, -1)).transpose(1, 2).flatten(1, 2)[None]
        copies, outputs = heads // groups, []
        parts = stacked.split([copies * len(block.distance) for block in self.blocks], 2)
        for block, part in zip(self.blocks, parts, strict=True):
            seen = known.index_select(0, block.nodes).transpose(0, 1)[None]
            keys, values = seen.split([size, seen.shape[3] - size], 3)
            mask = block.mask(window, copies, value.dtype)
            outputs.append(_attention(part, keys, values, mask, scale or size**-0.5))
        joined: Tensor = torch.cat(outputs, 2).unflatten(2, (-1, copies))
        return joined.transpose(1, 2).flatten(2, 3)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    if (
        query.requires_grad
        and query.is_cpu
        and query.dtype == torch.bfloat16
        and key.shape[2] <= _MAX_KEPT_KEYS
    ):
        # Three times as fast as the CPU's fused kernel in bf16, but the weights are kept for the gradient.
        return (torch.baddbmm(mask, query[0], key[0].mT, alpha=scale).softmax(-1) @ value[0])[None]
    # Nearly every block has a new shape, and cuDNN would build and keep a graph for each.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if query.is_cuda else nullcontext():
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _cost(queries: int, keys: int) -> int:
    """In query-key pairs. Gathering a key costs about as much as eight of them."""
    return (queries + 8) * keys


def _block(pieces: Sequence[tuple[list[int], int]], device: torch.device) -> _Block:
    paths = [np.asarray(path, dtype=np.int64) for path, _ in pieces]
    nodes = np.unique(np.concatenate(paths))
    distance = np.full((sum(count for _, count in pieces), len(nodes)), -1, dtype=np.int32)
    row = 0
    for path, (_, count) in zip(paths, pieces, strict=True):
        depths = np.arange(len(path), dtype=np.int32)
        distance[row : row + count, np.searchsorted(nodes, path)] = depths[-count:, None] - depths
        row += count
    return _Block(torch.from_numpy(nodes).to(device), torch.from_numpy(distance).to(device))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    tree: Layout | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # transformers builds no mask for a custom function, so without the layout nothing would be hidden.
    if tree is None:
        raise CannotBranch("its attention layers are not given the tree's layout")
    if others.get("softcap") is not None or others.get("s_aux") is not None:
        raise CannotBranch("its attention has capped scores or sinks")
    return tree.attend(getattr(module, "layer_idx", 0), query, key, value, scaling, sliding_window), None


def use_tree_attention(network: Any) -> str | None:
    """Switch the network to tree attention. If it cannot branch, leave it as it was and say why."""
    config = network.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if not network.is_backend_compatible():
        return "it does not take a custom attention function"
    AttentionInterface.register(NAME, _attend)
    usual = network.config._attn_implementation
    expected = _probe(network, [1, 2, 5], [0, 1, 2])
    network.set_attn_implementation(NAME)
    try:
        _check_branches(network, expected, config)
    except CannotBranch as cause:
        network.set_attn_implementation(usual)
        return str(cause)
    return None


def _check_branches(network: Any, expected: Tensor, config: Any) -> None:
    """Try a small tree, since a config does not tell of every way in which tokens can mix."""
    layout = TreeLayout([([0, 1, 2, 3], 4), ([0, 1, 4], 1)], network.device)
    found = _probe(network, [1, 2, 3, 4, 5], [0, 1, 2, 3, 2], tree=layout)
    if len(layout.windows) != config.num_hidden_layers:
        raise CannotBranch("not all of its layers are attention layers")
    kinds = getattr(config, "layer_types", None)
    windowed = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if windowed and not any(layout.windows):
        raise CannotBranch("its sliding window does not reach the attention function")
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.1
    if (found - expected).norm() > tolerance * expected.norm():
        raise CannotBranch("a branch of a tree gives other outputs than the same tokens alone")


@torch.no_grad()
def _probe(network: Any, tokens: list[int], positions: list[int], **extra: Any) -> Tensor:
    ids, places = torch.tensor([[tokens], [positions]], device=network.device)
    logits: Tensor = network(input_ids=ids, position_ids=places, use_cache=False, **extra).logits
    return logits[0, -1].float()
