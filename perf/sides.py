"""Runs each side in a process of its own, one at a time."""

import gc
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pkgutil import resolve_name
from typing import Any, Protocol, TypeVar

from perf.jobs import Outcome

Job = TypeVar("Job")


class Side(Protocol):
    def __call__(self, function: str, /, *arguments: Any) -> Any:
        """Call "module:function". By name, so that a process imports only what its side needs."""


def here(function: str, /, *arguments: Any) -> Any:
    """A side in this process. It holds no memory afterwards that the other side could miss."""
    try:
        with redirect_stdout(sys.stderr):
            return resolve_name(function)(*arguments)
    finally:
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


@contextmanager
def own_process() -> Iterator[Side]:
    """A side whose threads, allocator and patched classes are its own. It starts at its first call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(here, function, *arguments).result()


def alternate(
    jobs: Sequence[Job], ours: Callable[[Job], Outcome], peer: Callable[[Job], Outcome]
) -> list[tuple[Outcome, Outcome]]:
    """Both sides' outcomes for each job. They take turns to go first, so that a drift in speed hits both."""
    pairs = []
    for at, job in enumerate(jobs):
        if at % 2:
            theirs = peer(job)
            pairs.append((ours(job), theirs))
        else:
            pairs.append((ours(job), peer(job)))
    return pairs
