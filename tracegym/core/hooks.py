"""The pluggy hooks. A package implements them in a module named by its `tracegym` entry point."""

import inspect
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import pluggy

from tracegym.core.errors import describe, warn

if TYPE_CHECKING:
    from tracegym.core.stored import Traces
    from tracegym.core.trajectory import Step, ToolResult, Trajectory

hookimpl = pluggy.HookimplMarker("tracegym")
_hookspec = pluggy.HookspecMarker("tracegym")

#: The hooks that only tell a plugin of something. What implements one is a listener.
EVENT_HOOKS = frozenset(
    f"tracegym_{event}" for event in ("episode_start", "step", "tool_result", "episode_end", "train_step")
)


@dataclass(frozen=True)
class Lazy:
    """A plugin that is imported only when it is used."""

    #: "module:attribute"
    target: str
    summary: str = ""
    #: The extra of the plugin's package that installs what it imports.
    extra: str | None = None


#: Names, each with the plugin itself or a `Lazy`.
Offers = Mapping[str, Any]


class Hooks:
    """The first hooks offer plugins by name; the last five are told of events."""

    @_hookspec
    def tracegym_adapters(self) -> Offers | None:
        """`Adapter` classes."""

    @_hookspec
    def tracegym_recorders(self) -> Offers | None:
        """Callables that make a `Recorder` from a path."""

    @_hookspec
    def tracegym_benchmarks(self) -> Offers | None:
        """`Benchmark` subclasses. The spec `name:text` passes the text to the constructor."""

    @_hookspec
    def tracegym_models(self) -> Offers | None:
        """Callables that make a `Model`. The spec `name:text` passes them the text."""

    @_hookspec
    def tracegym_rewards(self) -> Offers | None:
        """`Reward` functions."""

    @_hookspec
    def tracegym_sandboxes(self) -> Offers | None:
        """Callables that make a `Sandbox` from files."""

    @_hookspec
    def tracegym_formats(self) -> Offers | None:
        """Trace file formats."""

    @_hookspec
    def tracegym_trainers(self) -> Offers | None:
        """Training functions."""

    @_hookspec(firstresult=True)
    def tracegym_framework_of(self, agent: object) -> str | None:
        """The name of the adapter for `agent`, found without importing any framework."""

    @_hookspec(firstresult=True)
    def tracegym_open_traces(self, path: str) -> "Traces | None":
        """A reader for the trace file at `path`. It creates nothing."""

    @_hookspec
    def tracegym_episode_start(self, trajectory: "Trajectory") -> None:
        """An episode began."""

    @_hookspec
    def tracegym_step(self, trajectory_id: str, index: int, step: "Step") -> None:
        """A model call finished."""

    @_hookspec
    def tracegym_tool_result(self, trajectory_id: str, index: int, result: "ToolResult") -> None:
        """A tool call finished."""

    @_hookspec
    def tracegym_episode_end(self, trajectory: "Trajectory") -> None:
        """An episode ended, or was scored after it ended."""

    @_hookspec
    def tracegym_train_step(self, trainer: str, step: int, metrics: Mapping[str, float]) -> None:
        """A trainer updated the weights."""


def shielded(listener: Callable[..., Any], who: str, *, wrapper: bool) -> Callable[..., Any]:
    """The listener, with its failures turned into warnings. pluggy would skip the listeners after it."""

    @contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the plugin's code
            warn(f"{who} failed: {describe(error)}")

    def call(*args: Any, **kwargs: Any) -> Any:
        with reporting():
            return listener(*args, **kwargs)

    def wrap(*args: Any, **kwargs: Any) -> Generator[None, Any, Any]:
        waiting = None
        with reporting():
            started = listener(*args, **kwargs)
            if next(started, started) is started:
                raise RuntimeError("it is a wrapper, and did not yield")
            waiting = started
        outcome = yield
        if waiting is not None:
            with reporting():
                try:
                    waiting.send(outcome)
                except StopIteration as end:
                    return end.value
                waiting.close()
                raise RuntimeError("it is a wrapper, and yielded twice")
        return outcome

    # A wrapper that is no generator must stay none, so that pluggy refuses it.
    return wraps(listener)(wrap if wrapper and inspect.isgeneratorfunction(listener) else call)
