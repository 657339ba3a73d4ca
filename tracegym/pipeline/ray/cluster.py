"""Connects this process to a Ray cluster, once."""

import atexit
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray

from tracegym.core.errors import InputError, describe
from tracegym.core.system.progress import note
from tracegym.pipeline.ray import host_and_port
from tracegym.pipeline.ray.head import Head
from tracegym.pipeline.ray.pool import Pool, last_line

_SECONDS_TO_CONNECT = 5
#: Ray reads these options from the environment when it is imported, which may have happened already.
#: The first keeps it from connecting a socket to a public DNS server to learn this machine's IP.
_CONSTANTS = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False, "NUM_REDIS_GET_RETRIES": 1}
_REMEDY = "Start a cluster with `ray start --head` and run tracegym on a machine of it, or use --ray local."


@dataclass(frozen=True)
class _Connection:
    #: None if the user's program had initialised Ray itself.
    address: str | None
    job: tuple[str, str]
    pool: Pool


_lock = threading.Lock()
_connection: _Connection | None = None
_head: Head | None = None


def connect(address: str) -> Pool:
    """Gives the workers of this process."""
    global _connection
    with _lock:
        if not ray.is_initialized():
            _init_ray(address)
            _connection = _Connection(address, _job(), Pool(str(Path.home()) if address == "local" else None))
        elif _connection is None or _connection.job != _job():
            _connection = _Connection(None, _job(), Pool(None))
            note(f"Episodes run on the Ray that this program has initialised, at {_connection.job[0]}.")
        elif _connection.address is not None and address not in (
            _connection.address,
            _connection.job[0],
            "auto",
        ):
            raise InputError(
                f"--ray is {address}, and this process already runs episodes on {_connection.address}. "
                "Use one cluster, or call ray.shutdown() in between."
            )
        return _connection.pool


def _job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.gcs_address, context.get_job_id()


def _init_ray(address: str) -> None:
    global _head
    if address == "local":
        if _head is None:
            _head = Head()
            atexit.register(disconnect)
        address = _head.address
    elif address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "auto":
        try:  # Ray would go on trying for minutes
            socket.create_connection(host_and_port(address), _SECONDS_TO_CONNECT).close()
        except OSError as error:
            raise InputError(f"No Ray cluster answers at {address} ({error}). {_REMEDY}") from error
    try:
        with _contained():
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        cause = last_line(describe(error.__cause__ or error), most=None)
        raise InputError(f"Cannot join the Ray cluster at {address}: {cause}. {_REMEDY}") from error


def disconnect() -> None:
    """It also ends the Ray that `local` started. One that the user initialised is left alone."""
    global _head, _connection
    if ray.is_initialized() and _connection is not None and _connection.address and _connection.job == _job():
        ray.shutdown()
    if _head is not None:
        _head.close()
    _head = _connection = None


@contextmanager
def _contained() -> Iterator[None]:
    """Sets the options for `ray.init`, and afterwards gives the program its SIGTERM handler back."""
    from ray._private import ray_constants

    with ExitStack() as stack:
        for name, value in _CONSTANTS.items():
            stack.callback(setattr, ray_constants, name, getattr(ray_constants, name))
            setattr(ray_constants, name, value)
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, handler)
        yield
