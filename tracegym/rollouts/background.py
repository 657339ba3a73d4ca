"""Runs episodes on a thread of their own, so that the caller can do other work meanwhile."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing

from tracegym.core.system.threads import Worker
from tracegym.core.trajectory import Task, Trajectory
from tracegym.rollouts.interception import callers
from tracegym.rollouts.runner import Runner, widen_thread_pool

#: Episodes that are cancelled get this long to tidy up.
_SECONDS_TO_END = 15


class Background:
    """Episodes start in the order in which they were given, `concurrency` at a time."""

    def __init__(self, concurrency: int) -> None:
        self._places = asyncio.Semaphore(concurrency)
        self._closed, loop = Future[None](), Future[asyncio.AbstractEventLoop]()

        async def serve() -> None:
            callers.add(threading.current_thread())
            widen_thread_pool(concurrency)
            loop.set_result(asyncio.get_running_loop())
            await asyncio.wrap_future(self._closed)

        with closing(Worker()) as worker:
            self._serving = worker.submit(lambda: asyncio.run(serve()))
        self._loop = loop.result()

    def start(self, runner: Runner, jobs: Sequence[tuple[Task, int]]) -> Future[list[Trajectory]]:
        """One trajectory for each (task, seed), in the same order."""

        async def one(task: Task, seed: int) -> Trajectory:
            async with self._places:
                return await runner.run(task, seed)

        async def together() -> list[Trajectory]:
            return await asyncio.gather(*(one(*job) for job in jobs))

        return asyncio.run_coroutine_threadsafe(together(), self._loop)

    def close(self) -> None:
        """Interrupt the episodes that are still running."""
        self._closed.set_result(None)
        futures.wait([self._serving], timeout=_SECONDS_TO_END)
