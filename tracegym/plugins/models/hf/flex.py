"""Tree attention for training on CUDA, as one FlexAttention kernel that skips the blocks no path crosses."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tracegym.core.errors import describe
from tracegym.core.progress import note
from tracegym.core.trie import ROOT, Trie
from tracegym.plugins.models.hf.attention import Layout, TreeLayout

_BLOCK = 128


@cache
def _kernel(device: str) -> Any:
    # Uncompiled, it computes the whole square: of use only to check the mask where there is no GPU.
    return torch.compile(flex_attention, dynamic=True) if device == "cuda" else flex_attention


class FlexLayout:
    """Needs nodes in depth-first order. Then k is an ancestor of q, or q itself, when k ≤ q < end[k]."""

    def __init__(self, trie: Trie, device: torch.device) -> None:
        self._length = len(trie)
        ends = list(range(1, len(trie) + 1))
        for node in reversed(range(len(trie))):
            if (parent := trie.parents[node]) != ROOT:
                ends[parent] = max(ends[parent], ends[node])
        padding = [0] * (-len(trie) % _BLOCK)
        self._ends = torch.tensor(ends + padding, device=device)
        self._depths = torch.tensor(trie.depths + padding, device=device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        output: Tensor = _kernel(query.device.type)(
            query.to(value.dtype),
            key.to(value.dtype),
            value,
            block_mask=self.mask(window),
            scale=scale,
            enable_gqa=True,
        )
        return output.transpose(1, 2)

    def mask(self, window: int | None) -> BlockMask:
        if window not in self._masks:
            self._masks[window] = self._make_mask(window)
        return self._masks[window]

    def _make_mask(self, window: int | None) -> BlockMask:
        ends, depths = self._ends, self._depths
        # The depth from which a key is too far back to be seen.
        horizons = depths + (window or self._length)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (depths[query] < horizons[key])

        # Rows are blocks of queries and columns blocks of keys. A full block needs no mask.
        starts = torch.arange(0, len(ends), _BLOCK, device=ends.device)
        first, by_block = starts[:, None], ends.view(-1, _BLOCK)
        touched = (starts <= first) & (first < by_block.amax(1))
        full = (starts < first) & (first + _BLOCK <= by_block.amin(1))
        full &= depths.view(-1, _BLOCK).amax(1, keepdim=True) < horizons.view(-1, _BLOCK).amin(1)
        return BlockMask.from_kv_blocks(
            *_listed(touched & ~full),
            *_listed(full),
            BLOCK_SIZE=_BLOCK,
            mask_mod=sees,
            seq_lengths=(self._length, self._length),
        )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks are set, and the columns with those first."""
    numbers = blocks.int()[None, None]
    return numbers.sum(-1).int(), numbers.argsort(dim=-1, descending=True, stable=True).int()


def flex_works(config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel compiles for these heads, and gives the outputs and gradients of the plain path."""
    try:
        errors = [_difference(config, device, dtype, length) for length in (20, 200)]
        if max(errors) < (1e-4 if dtype == torch.float32 else 0.05):
            return True
        cause = f"its results are off by {max(errors):.1g}"
    except Exception as error:  # noqa: BLE001 - the compiler's errors, and a missing Triton or C compiler
        cause = describe(error).partition("\n")[0]
    note(f"FlexAttention cannot be used here ({cause}), so attention runs a block at a time.")
    return False


def _difference(config: Any, device: torch.device, dtype: torch.dtype, length: int) -> float:
    trie = Trie()
    runs = [(trie.insert([0] * length + [1] * length), 2 * length)]
    runs.append((trie.insert([0] * length + [2] * length), length))
    heads = config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    noise = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(1, count, len(trie), size, generator=noise).to(device, dtype).requires_grad_()
        for count in (heads, groups, groups)
    ]

    def results(layout: Layout) -> Tensor:
        output = layout.attend(0, inputs[0], inputs[1], inputs[2], None, None)
        gradients = torch.autograd.grad(output.square().sum(), inputs)
        return torch.cat([each.detach().float().flatten() for each in (output, *gradients)])

    found, expected = results(FlexLayout(trie, device)), results(TreeLayout(runs, device))
    return float(((found - expected).norm() / expected.norm()).nan_to_num(1.0))
