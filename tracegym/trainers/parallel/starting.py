"""Starts the other ranks on this machine, for as long as one stage trains."""

import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment

from tracegym.core.errors import InputError, TracegymError
from tracegym.engine.networks import best_device
from tracegym.trainers.parallel.ranks import PATIENCE, Ranks

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def check_gpus(count: int) -> None:
    """With no GPU at all, the processes run on the processor."""
    kind = best_device().type
    if kind == "mps":
        raise InputError(f"gpus is {count}, but an Apple GPU trains in one process. Leave it out.")
    if kind == "cuda" and count > (found := torch.cuda.device_count()):
        raise InputError(
            f"gpus is {count}, and this machine shows {found}. Lower it, or start tracegym on several "
            "machines with `accelerate launch`."
        )


def join(meeting: str, rank: int, size: int) -> Ranks:
    """`meeting` is a folder that all of the ranks see."""
    device = torch.device("cuda", rank) if best_device().type == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    Path(meeting, f"ready-{rank}").touch()
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=Path(meeting, "store").as_uri(),
        rank=rank,
        world_size=size,
        timeout=PATIENCE,
    )
    return Ranks.joined(device)


@contextmanager
def started_ranks(size: int) -> Iterator[Ranks]:
    """This process is rank 0."""
    check_gpus(size)
    if dist.is_initialized():
        raise InputError("This program has a torch.distributed group already. Use `accelerate launch`.")
    # Orders are pickles, so the ranks listen on loopback alone.
    with (
        tempfile.TemporaryDirectory() as meeting,
        patch_environment(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK),
    ):
        others: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(1, size):
                words = [sys.executable, "-P", "-m", __package__, meeting, str(rank), str(size)]
                # In a session of its own, Ctrl-C reaches rank 0 alone, which then ends it.
                others.append(
                    subprocess.Popen(
                        words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
                    )
                )
            while len(list(Path(meeting).glob("ready-*"))) < len(others):
                _check_alive(others)
                time.sleep(0.1)
            ranks = join(meeting, 0, size)
            with _watching(others):
                yield ranks
        except RuntimeError:  # what torch raises for a lost connection, among much else
            time.sleep(1)
            _check_alive(others)
            raise
        finally:
            for each in others:
                each.kill()
                each.communicate()
            if dist.is_initialized():
                _abort()
                dist.destroy_process_group()


def _abort() -> None:
    """NCCL does not notice that a rank has gone: it waits for it, in an exchange and when it shuts down."""
    group: Any = dist.group.WORLD
    group.abort()


@contextmanager
def _watching(others: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    """Frees this process from an exchange as soon as another has ended."""

    def watch() -> None:
        while not over.wait(0.5):
            if any(each.poll() is not None for each in others):
                _abort()
                return

    over, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def _check_alive(others: list[subprocess.Popen[bytes]]) -> None:
    for rank, each in enumerate(others, 1):
        if (code := each.poll()) is not None:
            how = f"was killed by signal {-code}" if code < 0 else "failed, as it printed above"
            raise TracegymError(
                f"Training process {rank} {how}. To go on, run the recipe again, or give `train` --resume."
            )
