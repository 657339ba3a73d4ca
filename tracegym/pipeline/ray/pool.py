"""The driver's Ray actors. Ray places them on the cluster's machines, and each runs many episodes at once."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata
from typing import Any

import ray

from tracegym.core.errors import InfraError, InputError
from tracegym.pipeline.ray.worker import EpisodeWorker

SECONDS_TO_START = 300
#: Enough to keep workers off machines that offer no CPU, and too little to keep other work waiting.
_CPUS_EACH = 0.01
_OPTIONS = {
    "num_cpus": _CPUS_EACH,
    "scheduling_strategy": "SPREAD",
    "max_concurrency": 1 << 14,
    "enable_task_events": False,
    "runtime_env": {
        "env_vars": {
            # Ray would kill the processes that stay to remove a container, or to end a cmd: agent's children.
            "RAY_kill_child_processes_on_worker_exit": "false",
            # At Ray's usual low priority, a busy machine would push episodes past their time limit.
            "RAY_worker_niceness": "0",
            # uvloop connects in native code, where an agent's fence cannot see it.
            "RAY_USE_UVLOOP": "0",
        }
    },
}


class Pool:
    """`home` replaces the home folder that the workers inherit from Ray."""

    def __init__(self, home: str | None) -> None:
        self._actor, self._home = ray.remote(**_OPTIONS)(EpisodeWorker), home
        self._version, self._lock = metadata.version("tracegym"), threading.Lock()
        #: Each worker's number of running episodes.
        self._load: dict[Any, int] = {}
        self._size, self._alone = 1, 0

    def fill(self, episodes: int) -> None:
        """Have a worker for each free CPU, or for each episode if those are fewer."""
        with self._lock:
            free = ray.available_resources().get("CPU", 0) + _CPUS_EACH * len(self._load)
            self._size = max(1, len(self._load), min(episodes, round(free)))
            fresh = [self._start() for _ in range(self._size - len(self._load))]
            try:
                _check(fresh, self._version)
            except BaseException:
                for worker in fresh:
                    ray.kill(worker)
                raise
            self._load |= dict.fromkeys(fresh, 0)

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[Any]:
        """The worker with the fewest episodes. One that was lost is replaced now."""
        with self._lock:
            if len(self._load) < self._size:
                self._load[self._start()] = 0
            worker = min(self._load, key=self._load.__getitem__)
            self._load[worker] += 1
        try:
            yield worker
        finally:
            with self._lock:
                if worker in self._load:
                    self._load[worker] -= 1

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[Any]:
        """A worker for one episode. There are never more of these than of the others."""
        while not self._admit():
            await asyncio.sleep(0.1)  # places come free on any thread's loop
        try:
            worker = self._start()
            try:
                yield worker
            finally:
                ray.kill(worker)
        finally:
            with self._lock:
                self._alone -= 1

    def lose(self, worker: Any) -> None:
        """It may only be out of reach, and must not go on with episodes that are run again."""
        with self._lock:
            self._load.pop(worker, None)
        ray.kill(worker)

    def _admit(self) -> bool:
        with self._lock:
            admitted = self._alone < self._size
            self._alone += admitted
            return admitted

    def _start(self) -> Any:
        return self._actor.remote(self._home, self._version)


def _check(workers: list[Any], version: str) -> None:
    try:
        ray.get([worker.ready.remote() for worker in workers], timeout=SECONDS_TO_START)
    except ray.exceptions.GetTimeoutError:
        raise InfraError(
            f"Ray did not start the workers within {SECONDS_TO_START} s. "
            "See with `ray status` whether the cluster has a free CPU."
        ) from None
    except ray.exceptions.RayError as error:
        raise InputError(
            f"A Ray worker did not start: {last_line(error)}. Install tracegym {version} "
            "on every machine of the cluster, in the Python that runs Ray."
        ) from error


def last_line(error: BaseException | str, most: int | None = 300) -> str:
    """Ray's errors end with their cause, after a traceback or a table of ids."""
    return str(error).strip().rpartition("\n")[2].strip()[:most].rstrip(".")
