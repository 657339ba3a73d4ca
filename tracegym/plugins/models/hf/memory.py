"""Gives freed memory and idle threads back to the system."""

import ctypes
import sys

import torch

_OMP_PAUSE_SOFT = 1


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
