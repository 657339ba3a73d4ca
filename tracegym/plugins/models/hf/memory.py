"""Gives freed memory back to the system."""

import ctypes
import sys

import torch


def release_memory() -> None:
    """Call between sampling and training, whose buffers are of no use to each other.

    glibc keeps what a thread has freed for that thread, so a run would grow by a cache at each round.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
