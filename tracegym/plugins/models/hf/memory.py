"""How much memory is free, and giving freed memory and idle threads back to the system."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_OMP_PAUSE_SOFT = 1
#: A container's limit, under either version of cgroups. psutil sees only the host's memory.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = psutil.virtual_memory().available
    for path in _LIMITS:
        with suppress(OSError, ValueError):  # no such file, or no limit
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return free


def release_resources() -> None:
    """Call between sampling and training, whose buffers and threads are of no use to each other.

    glibc keeps what a thread has freed for that thread, so a run would grow by a cache at each round.
    GNU OpenMP keeps a team for each calling thread, and slows every operation once they outnumber the cores.
    """
    if sys.platform == "linux":
        process = ctypes.CDLL(None)
        if trim := getattr(process, "malloc_trim", None):
            trim(0)
        if hasattr(process, "GOMP_parallel") and (pause := getattr(process, "omp_pause_resource_all", None)):
            pause(_OMP_PAUSE_SOFT)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
