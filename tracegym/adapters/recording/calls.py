"""Watches one object's method, and makes a step of each call to a watched model client."""

import functools
import inspect
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import MethodType
from typing import Any, Protocol, TypeVar

from tracegym.adapters.recording.runs import Run, enclosing, guarded
from tracegym.core.message import Message
from tracegym.core.trajectory import Request, Step

T = TypeVar("T")
_lock = threading.Lock()
_current: ContextVar["ModelCall | None"] = ContextVar("tracegym_model_call", default=None)


class Watcher(Protocol):
    """Follows one call."""

    def inside(self) -> Any:
        """A context manager, entered whenever the method's own code runs."""

    def see(self, item: Any) -> None:
        """The result, or one item of a stream."""

    def close(self, error: BaseException | None) -> None: ...


#: Given the object and a call's arguments by name. None leaves the call unwatched.
Begin = Callable[[Any, dict[str, Any]], Watcher | None]


def watch(target: Any, name: str, begin: Begin, *, stream: bool) -> Begin:
    """Watch `target.name` unless it is watched already. Returns the `begin` that is in force."""
    with _lock:
        own = vars(target).get(name)
        if (earlier := getattr(own, "tracegym_begin", None)) is not None:
            return earlier  # type: ignore[no-any-return]
        wrapper = (_stream if stream else _coroutine)(
            # Looked up on each call, and bound to `self`: a deep copy must run itself, not the original.
            lambda self: own or inspect.getattr_static(type(self), name).__get__(self),
            begin,
        )
        functools.update_wrapper(wrapper, getattr(type(target), name))
        vars(wrapper)["tracegym_begin"] = begin
        vars(target)[name] = MethodType(wrapper, target)
        return begin


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Call:
    """A watcher whose faults are only warnings."""

    def __init__(self, begin: Begin, target: Any, method: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._what = f"a call of {type(target).__name__}"
        self._watcher: Watcher | None = None
        with guarded(self._what):
            # Subclasses rename parameters, so arguments are also offered by position.
            by_position = {str(position): value for position, value in enumerate(args)}
            by_name = dict(zip(inspect.signature(method).parameters, args, strict=False))
            self._watcher = begin(target, by_position | by_name | kwargs)

    def inside(self) -> Any:
        return self._watcher.inside() if self._watcher else nullcontext()

    def see(self, item: Any) -> None:
        if self._watcher:
            with guarded(self._what):
                self._watcher.see(item)

    def close(self, error: BaseException | None) -> None:
        if self._watcher:
            with guarded(self._what):
                self._watcher.close(error)


def _coroutine(original: Callable[[Any], Any], begin: Begin) -> Callable[..., Any]:
    async def watched(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = original(self)
        call = _Call(begin, self, method, args, kwargs)
        try:
            with call.inside():
                result = await method(*args, **kwargs)
        except BaseException as error:
            call.close(error)
            raise
        call.see(result)
        call.close(None)
        return result

    return watched


def _stream(original: Callable[[Any], Any], begin: Begin) -> Callable[..., Any]:
    async def watched(self: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        method = original(self)
        call = _Call(begin, self, method, args, kwargs)
        try:
            items = aiter(method(*args, **kwargs))
            try:
                while True:
                    # Never across a yield: a generator shares its context with the code that reads it.
                    with call.inside():
                        try:
                            item = await anext(items)
                        except StopAsyncIteration:
                            break
                    call.see(item)
                    yield item
            finally:
                # A loop that is shutting down may be closing the inner generator already.
                if hasattr(items, "aclose") and not getattr(items, "ag_running", False):
                    with call.inside():
                        await items.aclose()
        except BaseException as error:
            call.close(error)
            raise
        call.close(None)

    return watched


def calling_run() -> Run | None:
    """A client may be shared with agents that are not recorded: their calls have no run."""
    within = enclosing()
    return within if isinstance(within, Run) else None


def current_call() -> "ModelCall | None":
    return _current.get()


class ModelCall:
    """The part of a watcher that every client shares."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._outer = _current.get()
        self._recorded = False
        self._started_at, self._clock = time.time(), time.perf_counter()

    def inside(self) -> Any:
        return setting(_current, self)

    def keep(self, step: Step) -> None:
        self.run.episode.add_step(step)

    def add_step(self, request: Request, output: Message, **fields: Any) -> None:
        """When one client hands its call to another, the one nearest the model has recorded it."""
        if not self._recorded:
            timing = {"started_at": self._started_at, "seconds": time.perf_counter() - self._clock}
            step = Step.answering(request, output, agent=self.run.agent, **timing, **fields)
            self.keep(step)
        self._recorded = True
        if self._outer is not None:
            self._outer._recorded = True
