"""How much of tracegym's time is spent inside torch's own products and attention, on CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

_PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "mkldnn::_linear_pointwise")
_ATTENTION = ("aten::_scaled_dot_product_flash_attention_for_cpu", "aten::_softmax")


@dataclass
class Kernels:
    seconds: float = 0.0


@contextmanager
def timed_kernels(wanted: bool) -> Iterator[Kernels]:
    """In every thread, the sampler's too. The time is there once the block has ended."""
    found = Kernels()
    if not wanted:
        yield found
        return
    everywhere = _ExperimentalConfig(profile_all_threads=True)
    with profile(activities=[ProfilerActivity.CPU], experimental_config=everywhere) as profiler:
        yield found
    # The public list of events takes minutes to build.
    events = profiler.profiler.kineto_results.events()
    kernels = (each for each in events if each.name().startswith(_PRODUCTS + _ATTENTION))
    found.seconds = sum(each.duration_ns() for each in kernels) / 1e9
