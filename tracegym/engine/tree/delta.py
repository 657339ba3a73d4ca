"""The gated delta rule of Qwen3.5's recurrent layers over a prefix tree, in plain torch or TRL's kernels.

For each head, a token decays the state S, corrects what S gives for its key, and reads S with its query:

    S ← a·S,   S ← S + k·b(v - Sᵀk)ᵀ,   o = Sᵀq

Within a chunk the corrections solve one triangular system, so only S has to go from chunk to chunk.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus
from torch.utils.checkpoint import checkpoint

from tracegym.engine.tree.attention import TreeLayout
from tracegym.engine.tree.chunks import Chunks, Level

_PARTS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "A_log", "dt_bias", "norm")


def delta_layers(network: nn.Module) -> list[Any]:
    return [each for each in network.modules() if all(hasattr(each, name) for name in _PARTS)]


def use_tree_recurrence(network: nn.Module) -> None:
    for layer in delta_layers(network):
        if not hasattr(layer, "fused"):
            layer.__class__ = _branching(layer.__class__)


@cache
def _branching(kind: Any) -> type:
    def forward(self: Any, hidden_states: Tensor, *args: Any, tree: Any = None, **kwargs: Any) -> Any:
        if tree is None:
            return kind.forward(self, hidden_states, *args, **kwargs)
        tree.recurrences += 1
        x = hidden_states[0]
        given = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)
        with torch.autocast(x.device.type, enabled=False):
            mixed = (in_kernels if self.fused and tree.cache is None else in_chunks)(self, tree, *given)
        return self.out_proj(mixed)[None]

    return type(kind.__name__, (kind,), {"forward": forward, "fused": False})


def in_chunks(layer: Any, tree: TreeLayout, inputs: Tensor, gate: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """In fp32. A slab keeps only what it is given, so memory and the backward pass are linear in tokens."""
    chunks, back = tree.chunks, layer.conv1d.kernel_size[0] - 1
    shapes = (back, inputs.shape[1]), (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    if tree.cache is None:
        recent, states = inputs.new_zeros(1, *shapes[0]), inputs.new_zeros(1, *shapes[1], dtype=torch.float32)
    else:
        recent, states = tree.cache.states(layer.layer_idx, shapes, (inputs.dtype, torch.float32))
    windows, ends = chunks.windows(back)
    inputs, state = torch.cat([recent[chunks.sources].flatten(0, 1), inputs]), states[chunks.sources]
    if len(ends):
        recent.index_copy_(0, chunks.slots, inputs[ends])
    # An empty place neither decays the state nor writes to it.
    decay, strength = (_placed(each, chunks) for each in _gates(layer, a, b))
    read = inputs.index_select(0, windows.flatten()).unflatten(0, windows.shape)
    sizes, outputs = [sum(level.width for level in slab) for slab in chunks.slabs], []
    parts = (each.split(sizes) for each in (read, _placed(gate, chunks), decay, strength))
    for levels, *given in zip(chunks.slabs, *parts, strict=True):
        if torch.is_grad_enabled():
            output, state = checkpoint(_slab, layer, levels, states, state, *given, use_reentrant=False)
        else:
            output, state = _slab(layer, levels, states, state, *given)
        outputs.append(output)
    return torch.cat(outputs).index_select(0, chunks.places)


def _gates(layer: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """log a, and b."""
    return -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias), b.float().sigmoid()


def _placed(rows: Tensor, chunks: Chunks) -> Tensor:
    empty = rows.new_zeros(len(chunks.lengths) * chunks.size, rows.shape[1])
    return empty.index_copy(0, chunks.places, rows).view(-1, chunks.size, rows.shape[1])


def _heads(layer: Any, mixed: Tensor) -> list[Tensor]:
    """Queries, keys and values, as [..., heads, size]."""
    sizes = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
    parts = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    return [each.unflatten(-1, (-1, size)) for each, size in zip(parts, sizes, strict=True)]


def _slab(layer: Any, levels: Sequence[Level], cached: Tensor, state: Tensor, *given: Tensor) -> Any:
    """From the states of the level before to the outputs of these levels, and the states of the last."""
    read, gate, decay, strength = given
    size, taps = gate.shape[1], layer.conv1d.weight[:, 0].float().unbind(1)
    read = read.float()
    mixed = read[:, :size] * taps[0]
    for at, tap in enumerate(taps[1:], 1):
        mixed = torch.addcmul(mixed, read[:, at : at + size], tap)
    # From here on, [chunks, key heads, value heads for each, tokens, size].
    query, key, value = (each.transpose(1, 2).contiguous() for each in _heads(layer, silu(mixed)))
    query, key = (_unit(each)[:, :, None] for each in (query, key))
    query, grouped = query * layer.head_k_dim**-0.5, (layer.num_k_heads, -1)
    value = value.unflatten(1, grouped)
    decay, strength = (each.mT.unflatten(1, grouped)[..., None] for each in (decay.cumsum(1), strength))
    future = torch.ones(size, size, dtype=torch.bool, device=decay.device).triu(1)
    between, since = (decay - decay.mT).masked_fill(future, -torch.inf).exp(), decay.exp()
    # The corrections are u - w·S, where (I + b·k·kᵀ·between below its diagonal)·[u, w] = b·[v, since·k].
    solver = strength.mT
    if size > 1:
        eye = torch.eye(size, device=decay.device)
        system = (key @ key.mT) * (between * strength)
        solver = torch.linalg.solve_triangular(system, eye, upper=False, unitriangular=True) * solver
    terms = solver @ value, (solver * since.mT) @ key, (key * between[..., -1:, :].mT).mT, since[..., -1:, :]
    widths, starts, corrections = [level.width for level in levels], [], []
    by_level = (each.flatten(1, 2).split(widths) for each in terms)
    for level, u, w, fading, kept in zip(levels, *by_level, strict=True):
        starts.append(state if level.parents is None else state.index_select(0, level.parents))
        corrections.append(u - w @ starts[-1])
        state = torch.addcmul(fading @ corrections[-1], starts[-1], kept)
        if level.kept:
            places, slots = level.kept
            cached.index_copy_(0, slots, state if len(places) == len(state) else state[places])
    start, correction = (
        (torch.cat(xs) if xs[1:] else xs[0]).unflatten(1, grouped) for xs in (starts, corrections)
    )
    output = (query * since) @ start + ((query @ key.mT) * between) @ correction
    return _gated(layer, output.flatten(1, 2).transpose(1, 2).to(gate.dtype), gate), state


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _gated(layer: Any, output: Tensor, gate: Tensor) -> Tensor:
    normed: Tensor = layer.norm(output.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return normed.view(-1, layer.value_dim)


def in_kernels(layer: Any, tree: TreeLayout, inputs: Tensor, gate: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """With TRL's Triton kernels, for a whole tree on CUDA. `branching.py` tries them before they are used."""
    kernels = import_module("trl.kernels.tree_gated_delta_rule")
    segments = tree.chunks.segments
    ending = {each.nodes[-1]: at for at, each in enumerate(segments)}
    parents, depths = [ending.get(each.parent, -1) for each in segments], list[int]()
    for parent in parents:
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
    lengths = [len(each.nodes) for each in segments]
    lists = {"cu_seqlens_q": [0, *accumulate(lengths)], "segment_parents": parents, "segment_depths": depths}
    shape: dict[str, Any] = {f"tree_{k}": inputs.new_tensor(v, dtype=torch.int32) for k, v in lists.items()}
    shape["tree_level_sizes"] = [count for _, count in sorted(Counter(depths).items())]
    shape["tree_n_chunks"] = sum(-(-each // 64) for each in lengths)
    mixed = kernels.tree_causal_conv1d(
        None, inputs.t()[None], layer.conv1d.weight[:, 0], None, "silu", **shape
    )
    given = [each.contiguous() for each in _heads(layer, mixed.mT)]
    decay, strength = _gates(layer, a[None], b[None])
    output, _ = kernels.tree_chunk_gated_delta_rule(None, *given, decay, strength.to(b.dtype), True, **shape)
    found: Tensor = checkpoint(_gated, layer, output, gate, use_reentrant=False)
    return found
