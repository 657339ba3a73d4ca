"""Crossing between blocking code and event loops."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def _start(function: Callable[[], T]) -> Future[T]:
    """A daemon thread for each call: in a pool, calls that hang would block the rest, and the exit."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except StopIteration as error:  # an asyncio future cannot carry one, and would never finish
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:  # noqa: BLE001 - handed to whoever waits
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a sync or async function without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await asyncio.wrap_future(_start(lambda: function(*args, **kwargs)))
    return await result if inspect.iscoroutine(result) else result


def wait(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from blocking code, even where a loop is running already, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _start(lambda: asyncio.run(coroutine)).result()
    return asyncio.run(coroutine)
