"""Makes a network run over prefix trees, and tries each way of doing so before it is trusted."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from tracegym.core.errors import TracegymError, describe
from tracegym.core.system.progress import note
from tracegym.engine.dimensions import heads_of, layer_config
from tracegym.engine.tree import delta
from tracegym.engine.tree.attention import Kernel, TreeLayout
from tracegym.engine.tree.cache import CacheView, PrefixCache
from tracegym.engine.tree.trie import Trie

NAME = "tracegym_tree"
_KINDS = {"full_attention", "sliding_attention"}


class CannotBranch(TracegymError):
    """The architecture does something that tree attention would get wrong."""


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    tree: TreeLayout | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # transformers builds no mask for a custom function, so without the layout nothing would be hidden.
    if tree is None:
        raise CannotBranch("its attention layers are not given the tree's layout")
    if others.get("softcap") is not None or others.get("s_aux") is not None:
        raise CannotBranch("its attention has capped scores or sinks")
    return tree.attend(getattr(module, "layer_idx", 0), query, key, value, scaling, sliding_window), None


def obstacle(network: Any) -> str | None:
    """Why it cannot branch, if that can be told without running it."""
    kinds = getattr(network.config.get_text_config(), "layer_types", None)
    hybrid = delta.delta_layers(network)
    if others := set(kinds or ()) - _KINDS - ({"linear_attention"} if hybrid else set()):
        return f"it has {', '.join(sorted(others))} layers"
    # A hybrid says no on account of its recurrent layers.
    return (
        None if hybrid or network.is_backend_compatible() else "it does not take a custom attention function"
    )


def use_trees(network: Any) -> str | None:
    """Switch the network to trees. If it cannot branch, leave its attention as it was and say why."""
    if cause := obstacle(network):
        return cause
    AttentionInterface.register(NAME, _attend)
    usual = network.config._attn_implementation
    expected = _probe(network, [1, 2, 5], [0, 1, 2])
    network.set_attn_implementation(NAME)
    delta.use_tree_recurrence(network)
    try:
        _check_branches(network, expected)
    except CannotBranch as cause:
        network.set_attn_implementation(usual)
        return str(cause)
    return None


def _check_branches(network: Any, expected: Tensor) -> None:
    """Try a small tree, since a config does not tell of every way in which tokens can mix."""
    config = network.config.get_text_config()
    layout = TreeLayout([([0, 1, 2, 3], 4), ([0, 1, 4], 1)], network.device)
    found = _probe(network, [1, 2, 3, 4, 5], [0, 1, 2, 3, 2], tree=layout)
    if len(layout.windows) + layout.recurrences != config.num_hidden_layers:
        raise CannotBranch("not all of its layers follow the tree")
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


def best_kernel(network: Any, dtype: torch.dtype, *, cudnn: bool) -> Kernel:
    """A fused attention that works for this network's heads, if one does. Only training asks for cuDNN."""
    if network.device.type != "cuda" or dtype != torch.bfloat16:
        return "blocks"
    heads, groups, size = heads_of(layer_config(network.config.get_text_config(), 0))
    works = partial(kernel_works, heads=heads, groups=groups, size=size, device=network.device)
    if not works("flash"):
        return "blocks"
    return "cudnn" if cudnn and works("cudnn") else "flash"


@cache
def kernel_works(kernel: Kernel, heads: int, groups: int, size: int, device: torch.device) -> bool:
    """In training, with a window, and as the sampler uses it: a token each, behind a long trunk."""
    spans, trie = _forked(1100)
    shapes = [(1, count, len(trie), size) for count in (heads, groups, groups)]

    def attend(kernel: Kernel, *given: Tensor) -> Tensor:
        query, key, value = given
        whole, cache = TreeLayout(spans, device, kernel), PrefixCache(len(trie))
        cache.trie, ends = trie, torch.tensor([path[-1] for path, _ in spans], device=device)
        tips = TreeLayout([(path, 1) for path, _ in spans], device, kernel, CacheView(cache, ends, {}, {}))
        with torch.no_grad():
            cache.write(
                torch.arange(len(trie), device=device), 0, torch.cat([key, value], 3)[0].transpose(0, 1)
            )
            sampled = tips.attend(0, query[:, :, ends], key[:, :, ends], value[:, :, ends], None, None)
        trained = [whole.attend(0, query, key, value, None, window) for window in (None, 50)]
        # Scaled, so that its few rows count as much as the others.
        return torch.cat([*trained, sampled * len(trie) ** 0.5], 1)

    name = "cuDNN's attention" if kernel == "cudnn" else "FlashAttention"
    return _agrees(name, partial(attend, kernel), partial(attend, "blocks"), shapes, device)


def use_delta_kernels(network: Any, dtype: torch.dtype) -> None:
    """Where they can train: on Hopper, Triton before 3.7.1 gets their backward pass wrong."""
    if (
        not (layers := delta.delta_layers(network))
        or network.device.type != "cuda"
        or dtype != torch.bfloat16
    ):
        return
    (spans, trie), layer = _forked(100), layers[0]
    widths = layer.conv_dim, layer.value_dim, layer.num_v_heads, layer.num_v_heads
    fast, plain = (
        partial(way, layer, TreeLayout(spans, network.device)) for way in (delta.in_kernels, delta.in_chunks)
    )
    fused = _agrees("TRL's delta rule", fast, plain, [(len(trie), each) for each in widths], network.device)
    for each in layers:
        each.fused = fused


def _forked(length: int) -> tuple[list[tuple[list[int], int]], Trie]:
    trie = Trie()
    spans = [(trie.insert([0] * length + [1] * 70), length + 70), (trie.insert([0] * length + [2] * 90), 90)]
    return spans, trie


def _agrees(
    name: str,
    fast: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
) -> bool:
    """Whether the fast way runs here, and gives the outputs and gradients of the plain one in bf16."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def results(way: Callable[..., Tensor]) -> list[Tensor]:
        noise = torch.Generator().manual_seed(0)
        inputs = [
            torch.randn(each, generator=noise).to(device, torch.bfloat16).requires_grad_() for each in shapes
        ]
        output = way(*inputs).float()
        return [
            output.detach(),
            *(each.float() for each in torch.autograd.grad(output.square().sum(), inputs)),
        ]

    try:
        pairs = zip(results(fast), results(plain), strict=True)
        error = max(float(((one - other).norm() / other.norm()).nan_to_num(1.0)) for one, other in pairs)
        if error < 0.05:
            return True
        cause = f"its results are off by {error:.1g}"
    except Exception as failure:  # noqa: BLE001 - each kernel refuses in its own way
        cause = describe(failure).partition("\n")[0][:200]
    note(f"{name} cannot be used here ({cause}), so a slower way is taken.")
    return False
