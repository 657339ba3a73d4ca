"""What sampling holds: the KV cache, in this process or in a vLLM server."""

from typing import Any

from tracegym.engine.sampler.capacity import capacity_for, least_tokens
from tracegym.engine.sampler.folding import MAX_FOLDED_BYTES
from tracegym.engine.sampler.padded_decoder import MAX_ROWS
from tracegym.engine.sampler.tree_decoder import MAX_LOGITS, MAX_TOKENS
from tracegym.engine.tree.chunks import SLAB_TOKENS
from tracegym.engine.tree.flash import MAX_KEYS
from tracegym.pipeline.planning.devices import Device
from tracegym.pipeline.planning.shape import Shape

#: Allowances for vLLM: its context, CUDA graphs and sampler, and the tokens that it takes in one pass.
VLLM_BYTES, _VLLM_TOKENS = 2_000_000_000, 8192


def sequence_bytes(shape: Shape, tokens: int, itemsize: int, split: int = 1) -> int:
    """One sequence's cache, on each of `split` GPUs. A key head is never divided, but copied.

    An attention layer has 2 · key heads · head size numbers for each token, a sliding one only within its
    window. A recurrent layer has one fp32 state and its convolution's last inputs, whatever the length.
    """
    each = 2 * -(-shape.kv_heads // split) * shape.head_size * itemsize
    sizes = {"full": each * tokens, "sliding": each * min(tokens, shape.window or tokens), "recurrent": 0}
    if rule := shape.recurrence:
        sizes["recurrent"] = rule.state(itemsize) // split
    return sum(sizes[kind] * count for kind, count in shape.kinds.items())


def folded_bytes(shape: Shape, device: Device, itemsize: int) -> int:
    """The CPU's sampler has a packed copy of the weights, with the head in fp32."""
    if not device.fused or 4 * shape.parameters > MAX_FOLDED_BYTES:
        return 0
    return (itemsize if shape.branches else 4) * shape.linear_parameters + 4 * shape.vocabulary * shape.hidden


def in_process(
    shape: Shape, device: Device, itemsize: int, tokens: int, sequences: int, free: int
) -> dict[str, Any]:
    """The cache takes its share of the `free` memory, and holds at least one sequence."""
    # The tree's cache keeps the keys that a window has left behind, since another branch may need them.
    recurrent, kind = shape.kinds.get("recurrent", 0), "gpu" if device.kind == "cuda" else "cpu"
    layer = 2 * shape.kv_heads * shape.head_size * itemsize
    each, rule = max((len(shape.layers) - recurrent) * layer, 1), shape.recurrence if shape.branches else None
    state = recurrent * rule.state(4) if rule else 0
    capacity, _, slots = capacity_for(free, each, state, on_gpu=kind == "gpu")
    if shape.branches:
        held = min(max(capacity, least_tokens(tokens, MAX_TOKENS[kind])), tokens * sequences)
        fed = min(MAX_TOKENS[kind], held)
        masks = fed * tokens * itemsize * shape.heads // shape.kv_heads
        working = fed * _working(shape, itemsize) + 4 * MAX_LOGITS * shape.vocabulary
        working += layer * min(held, MAX_KEYS) if kind == "gpu" else masks
        rows, cache = held // tokens, held * each
        if rule:
            rows, slots = min(rows, slots // 2), min(slots, 3 * sequences)
            cache += slots * recurrent * rule.state(itemsize)
            working += min(fed, SLAB_TOKENS[kind]) * rule.terms // 2
    else:  # whole prompts go in at once, and a batch that runs out of memory is halved
        rows = max(min(MAX_ROWS, sequences, capacity // tokens), 1)
        one = sequence_bytes(shape, tokens, itemsize)
        prefill = tokens * _working(shape, itemsize)
        prefill += tokens * shape.recurrence.terms // 2 if shape.recurrence else 0
        while rows > 1 and rows * (one + prefill + tokens**2 * (1 + itemsize)) > free * 0.9:
            rows //= 2
        cache, working = rows * one, rows * (prefill + tokens**2 * (1 + itemsize) * (rows > 1))
    return {"kv_cache": cache, "activations": working, "detail": _holds(rows, tokens)}


def in_vllm(
    shape: Shape, itemsize: int, tokens: int, sequences: int, gpus: int, share: int
) -> dict[str, Any]:
    """It starts if one sequence fits in its `share` of each GPU. Those that find no room wait."""
    weights = itemsize * shape.parameters // gpus
    working = _VLLM_TOKENS * _working(shape, itemsize) // gpus
    one = sequence_bytes(shape, tokens, itemsize, gpus)
    rows = max(share - weights - working - VLLM_BYTES, 0) // max(one, 1)
    return {
        "weights": weights,
        "activations": working,
        "kv_cache": one * min(max(rows, 1), sequences),
        "overhead": VLLM_BYTES,
        "detail": _holds(rows, tokens),
    }


def _working(shape: Shape, itemsize: int) -> int:
    """For a token in one layer, with no gradient."""
    return itemsize * (3 * shape.inner + 4 * shape.hidden)


def _holds(rows: int, tokens: int) -> str:
    if not rows:
        return f"There is no room for one sequence of {tokens:,} tokens."
    return f"There is room for {rows:,} sequence{'s' * (rows != 1)} of {tokens:,} tokens at once."
