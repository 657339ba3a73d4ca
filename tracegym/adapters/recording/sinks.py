"""Sinks made of other sinks: several stores at once, and a store behind redaction."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tracegym.core.episode import Recorder, Sink
from tracegym.core.registry import registry
from tracegym.core.trajectory import Step, ToolResult, Trajectory

#: Makes a recorder redact. It is hashable, and equal to one that does the same.
Redaction = Callable[[Recorder], Recorder]


class Listeners(Sink):
    """The plugins that listen to events, as if they were a store."""

    def __init__(self) -> None:
        super().__init__(None)

    def deliver(self, event: str | None, arguments: dict[str, Any]) -> None:
        if event:
            registry().emit(event, **arguments)


class Several(Sink):
    def __init__(self, parts: Sequence[Sink]) -> None:
        super().__init__(None)
        self.parts = list(parts)

    def send(self, event: str, **arguments: Any) -> None:
        self.deliver(event, arguments)
        super().send(event, **arguments)

    def deliver(self, event: str | None, arguments: dict[str, Any]) -> None:
        for part in self.parts:
            part.deliver(event, arguments)


class Redacted(Sink):
    """In a recorded episode, it asks for the redaction of all that episode's stores."""

    def __init__(self, plain: Sink, redaction: Redaction) -> None:
        super().__init__(redaction(_Through(plain)))
        self.plain, self.redaction = plain, redaction
        self._listeners: Sink | None = None

    def send(self, event: str, **arguments: Any) -> None:
        self._listeners = self._listeners or Redacted(Listeners(), self.redaction)
        self.deliver(event, arguments)
        self._listeners.deliver(event, arguments)


def redaction_of(sink: Sink) -> Redaction | None:
    """That which its recorder applies."""
    return getattr(sink.recorder, "redaction", None)


def file_of(sink: Sink) -> Hashable:
    """Equal for two sinks that write to one store."""
    path = getattr(sink.recorder, "path", sink.store)
    return os.path.realpath(path) if isinstance(path, str | os.PathLike) else id(sink.store)


class _Through:
    """A sink as a recorder."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def episode_start(self, trajectory: Trajectory) -> None:
        self._sink.deliver("episode_start", {"trajectory": trajectory})

    def step(self, trajectory_id: str, index: int, step: Step) -> None:
        self._sink.deliver("step", {"trajectory_id": trajectory_id, "index": index, "step": step})

    def tool_result(self, trajectory_id: str, index: int, result: ToolResult) -> None:
        self._sink.deliver("tool_result", {"trajectory_id": trajectory_id, "index": index, "result": result})

    def episode_end(self, trajectory: Trajectory) -> None:
        self._sink.deliver("episode_end", {"trajectory": trajectory})

    def __getattr__(self, name: str) -> Callable[[str], Any]:
        """What only some recorders have."""
        if name in ("resume", "draft"):
            self._sink.deliver(None, {})
            if hasattr(self._sink.recorder, name):
                return lambda key: self._sink.deliver(name, {"key": key})
        raise AttributeError(name)

    def __repr__(self) -> str:
        return str(self._sink.store)
