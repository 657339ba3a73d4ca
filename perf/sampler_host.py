"""The row `sampler_host`: the sampler's own work for a step, around a network that does none."""

import random
import time
from statistics import median
from types import SimpleNamespace
from typing import Any

from perf.bench import Bench
from perf.results import Row, limited

_REPLIES, _CONTEXTS, _STEPS, _LIMIT = 64, (1000, 4000, 16000), 40, 5.0


def row(bench: Bench) -> Row:
    """The value is that of the slower case at 4,000 tokens: eight rollouts to a prompt, or one."""
    times = {
        case: {
            context: bench.ours(f"{__name__}:milliseconds", bench.scaled(context), rollouts)
            for context in _CONTEXTS
        }
        for case, rollouts in {"groups of 8": 8, "nothing shared": 1}.items()
    }
    steps = max((each[4000] for each in times.values()), key=median)
    medians = {
        case: {context: median(found) for context, found in each.items()} for case, each in times.items()
    }
    return limited(steps, _LIMIT, "ms a step") | {"by_context": medians, "machine": bench.machine.describe()}


def milliseconds(context: int, rollouts: int) -> list[float]:
    """Of each step. On a GPU, that includes drawing from Qwen3's vocabulary, which on a CPU is left out."""
    import torch

    from tracegym.engine.networks import best_device
    from tracegym.engine.sampler.drafting import Drafter
    from tracegym.engine.sampler.generation import Generation, SamplingRule
    from tracegym.engine.sampler.tree_decoder import MAX_LOGITS, TreeDecoder
    from tracegym.engine.tree.cache import PrefixCache

    device, source = best_device(), random.Random(0)
    logits = torch.randn(2 * MAX_LOGITS, 151936 if device.type == "cuda" else 256, device=device)

    class Stub(SimpleNamespace):
        def __call__(self, logits_to_keep: torch.Tensor, tree: Any, **_: Any) -> Any:
            tree.attention()  # as its first attention layer would
            return SimpleNamespace(logits=logits[None, : len(logits_to_keep)])

    kernel = "flash" if device.type == "cuda" else "blocks"
    decoder = TreeDecoder(Stub(device=device), PrefixCache(1 << 21), Drafter(), kernel=kernel)
    prompts = [source.choices(range(50_000), k=context) for _ in range(_REPLIES // rollouts)]
    replies = [
        Generation(prompt, 10_000, lambda _: False, SamplingRule(1.0), random.Random(source.random()))
        for prompt in prompts
        for _ in range(rollouts)
    ]
    times = []
    with torch.inference_mode():
        while waiting := [each for each in replies if not each.completion]:
            decoder.advance(waiting)
        for _ in range(_STEPS + 2):
            started = time.perf_counter()
            decoder.advance(replies)
            times.append(1000 * (time.perf_counter() - started))
    return times[2:]
