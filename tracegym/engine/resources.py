"""The memory and the cores that are free, and giving them back to the system."""

import ctypes
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

_OMP_PAUSE_SOFT = 1
#: A container's limit, under either version of cgroups. psutil sees only the host's memory.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_WINDOW_SECONDS = 1.0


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


class Cores:
    """Every operation waits for all of its threads, so one that has to share a core holds up the rest."""

    #: The number of threads moves the last bits of a result, so deterministic training turns this off.
    adapting = True

    def __init__(self, *, in_use: bool) -> None:
        self._in_use = in_use
        self._free: int | None = None
        self._since, self._before = time.monotonic(), _seconds_to_be_had()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Around a pass. It never has more threads than torch was given."""
        if self._in_use and (passed := time.monotonic() - self._since) >= _WINDOW_SECONDS:
            before, self._before, self._since = self._before, _seconds_to_be_had(), time.monotonic()
            self._free = max(round((self._before - before) / passed), 1)
        usual = torch.get_num_threads()
        if not self.adapting or self._free is None or self._free >= usual:
            yield
            return
        torch.set_num_threads(self._free)
        try:
            yield
        finally:
            torch.set_num_threads(usual)


def _seconds_to_be_had() -> float:
    """Those that this process has used, and those for which its cores have been idle."""
    process, cores = psutil.Process(), psutil.cpu_times(percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cores))
    ours = [cores[at] for at in allowed if at < len(cores)] or cores
    return time.process_time() + sum(each.idle + getattr(each, "iowait", 0) for each in ours)
