"""Crossing between blocking code and event loops."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Runs sync functions on one thread, as state such as a SQLite connection requires.

    It is a daemon of its own: in a pool, calls that hang would block the rest, and the exit.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except StopIteration as error:  # an asyncio future cannot carry one, and would never finish
                    future.set_exception(RuntimeError(repr(error)))
                except BaseException as error:  # noqa: BLE001 - handed to whoever waits
                    future.set_exception(error)

        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_work_through, args=(self._jobs,), daemon=True).start()
        self._jobs.put(partial(contextvars.copy_context().run, job))
        return future

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a sync or async function without blocking the event loop."""
        try:
            if inspect.iscoroutinefunction(function):
                return await function(*args, **kwargs)
            try:
                result = await asyncio.wrap_future(self.submit(partial(function, *args, **kwargs)))
            except asyncio.CancelledError:
                self.close()  # the call may never return, so later ones get a new thread
                raise
            return await result if inspect.iscoroutine(result) else result
        except SystemExit as error:  # as from argparse, given a model's arguments; it would end the whole run
            raise RuntimeError(repr(error)) from error

    def close(self) -> None:
        """Let the thread end once it has done what it was given."""
        jobs, self._jobs = self._jobs, None
        if jobs is not None:
            jobs.put(None)


def _work_through(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()


class Pool(futures.ThreadPoolExecutor):
    """A loop's default executor that keeps context variables, which AutoGen's sync tools would lose."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return super().submit(contextvars.copy_context().run, partial(function, *args, **kwargs))


def wait(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from blocking code, even where a loop is running already, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _wait_in_a_thread(coroutine)
    return asyncio.run(coroutine)


def _wait_in_a_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    left: Future[None] = Future()

    async def until_the_caller_leaves() -> T:
        work = asyncio.ensure_future(coroutine)
        asyncio.wrap_future(left).add_done_callback(lambda _: work.cancel())
        return await work

    with closing(Worker()) as worker:
        running = worker.submit(lambda: asyncio.run(until_the_caller_leaves()))
    try:
        return running.result()
    finally:
        if not running.done():  # Ctrl-C, which only this thread hears
            left.set_result(None)
            futures.wait([running], timeout=10)
