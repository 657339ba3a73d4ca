"""Runs episodes on a thread of their own, so that the caller can do other work meanwhile."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing, contextmanager

from tracegym.core.system import threads
from tracegym.core.trajectory import Task, Trajectory
from tracegym.rollouts.interception import callers
from tracegym.rollouts.runner import THREADS_EACH, Runner

#: Episodes that are cancelled get this long to tidy up.
_SECONDS_TO_END = 15


class Background:
    """Episodes start in the order in which they were given, `concurrency` at a time."""

    def __init__(self, loop: asyncio.AbstractEventLoop, concurrency: int) -> None:
        self._loop, self._places = loop, asyncio.Semaphore(concurrency)

    def start(self, runner: Runner, jobs: Sequence[tuple[Task, int]]) -> Future[list[Trajectory]]:
        """One trajectory for each (task, seed), in the same order."""

        async def one(task: Task, seed: int) -> Trajectory:
            async with self._places:
                return await runner.run(task, seed)

        async def together() -> list[Trajectory]:
            return await asyncio.gather(*(one(*job) for job in jobs))

        return asyncio.run_coroutine_threadsafe(together(), self._loop)


@contextmanager
def background(concurrency: int) -> Iterator[Background]:
    """Episodes that are still running at the end are interrupted."""
    loop, left = Future[asyncio.AbstractEventLoop](), Future[None]()

    async def serve() -> None:
        callers.add(threading.current_thread())
        asyncio.get_running_loop().set_default_executor(threads.Pool(THREADS_EACH * concurrency))
        loop.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(left)

    with closing(threads.Worker()) as worker:
        serving = worker.submit(lambda: asyncio.run(serve()))
    try:
        yield Background(loop.result(), concurrency)
    finally:
        left.set_result(None)
        futures.wait([serving], timeout=_SECONDS_TO_END)
