"""A trajectory while it is being written, and where it is written to."""

import os
import threading
import time
import uuid
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from tracegym.core.errors import describe, warn
from tracegym.core.message import Message
from tracegym.core.registry import registry
from tracegym.core.trajectory import Origin, Score, Status, Step, Task, ToolResult, Trajectory, given_score


class Recorder(Protocol):
    """Keeps an episode's events. Its plugin is a callable that takes a path.

    Calls come from any thread, in order within one episode. `index` counts from 0.
    """

    def episode_start(self, trajectory: Trajectory) -> None: ...

    def step(self, trajectory_id: str, index: int, step: Step) -> None: ...

    def tool_result(self, trajectory_id: str, index: int, result: ToolResult) -> None: ...

    def episode_end(self, trajectory: Trajectory) -> None:
        """Given the whole trajectory. Called again if its score changes afterwards."""


#: A path (`.jsonl` for JSON Lines, any other for SQLite), `recorder-name:path`, or a recorder.
StoreSpec = str | os.PathLike[str] | Recorder


def open_recorder(store: StoreSpec) -> Recorder:
    """The recorder for a store. Raises InputError when it cannot be opened."""
    if not isinstance(store, str | os.PathLike):
        return store
    path = os.fspath(store)
    name, colon, rest = path.partition(":")
    if colon and name in registry().entries("recorder"):
        path = rest
    else:
        name = "jsonl" if Path(path).suffix.lower() == ".jsonl" else "sqlite"
    recorder: Recorder = registry().load("recorder", name)(path)
    return recorder


class Sink:
    """Delivers events to one store and to every listening plugin. It warns, and never raises."""

    def __init__(self, store: StoreSpec | None, *, lazy: bool = False) -> None:
        """A `lazy` one makes no file before it has an event."""
        self.store = store
        self.recorder: Recorder | None = None
        self._lock = threading.Lock()
        self._last_failure: str | None = None
        if store is not None and not lazy:
            # Opened now, so that a relative path keeps its meaning if the program changes folder.
            self.deliver(None, {})

    def send(self, event: str, **arguments: Any) -> None:
        if self.store is not None:
            self.deliver(event, arguments)
        registry().emit(event, **arguments)

    def deliver(self, event: str | None, arguments: dict[str, Any]) -> Any:
        """Give an event to the store alone, and return its reply. Without an event, only open the store."""
        assert self.store is not None
        try:
            with self._lock:
                if self.recorder is None:
                    self.recorder = open_recorder(self.store)
            if event:
                return getattr(self.recorder, event)(*arguments.values())
        except Exception as error:  # noqa: BLE001 - no fault of a recorder may reach the agent
            if describe(error) != self._last_failure:
                self._last_failure = describe(error)
                warn(f"tracegym cannot record to {self.store}: {describe(error)}")
        return None


class _Repeats:
    """Frameworks send their whole history with every call. An episode keeps one copy of each message."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Any] = {}

    def shared(self, step: Step) -> Step:
        try:
            *messages, output = map(self._message, [*step.messages, step.output])
            tools = self._first.setdefault(repr(step.tools), step.tools)
        except (TypeError, ValueError, AttributeError, RecursionError):  # its recorder will say what is wrong
            return step
        return step.model_copy(update={"messages": messages, "output": output, "tools": tools})

    def _message(self, message: Message) -> Any:
        if type(message) is not Message:
            return message
        calls = [(call.id, call.name, call.arguments) for call in message.tool_calls]
        # `repr`, since `==` would ignore the order of keys, and take 1 for True.
        parts = repr(message.attachments) if message.attachments else None
        key = (
            message.role,
            message.content,
            message.reasoning,
            message.tool_call_id,
            message.name,
            parts,
            *calls,
        )
        return self._first.setdefault(key, message)


class Episode:
    """Collects one trajectory and reports each part as it happens. Safe to share between threads."""

    def __init__(
        self,
        sink: Sink,
        task: Task | str | None = None,
        *,
        origin: Origin = "recorded",
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self.sink = sink
        self._lock = threading.RLock()
        self._steps: list[Step] = []
        self._results: list[ToolResult] = []
        self._repeats = _Repeats()
        self._head = Trajectory(
            id=uuid.uuid4().hex,
            task=task if task is None or isinstance(task, Task) else Task(id=str(task)),
            origin=origin,
            tags=dict(tags or {}),
            started_at=time.time(),
        )
        sink.send("episode_start", trajectory=self._head)

    @property
    def id(self) -> str:
        return self._head.id

    @property
    def trajectory(self) -> Trajectory:
        """All that has happened so far."""
        with self._lock:
            return self._head.model_copy(update={"steps": [*self._steps], "tool_results": [*self._results]})

    @property
    def finished(self) -> bool:
        return self._head.status != "running"

    def add_step(self, step: Step) -> None:
        with self._lock:
            self._steps.append(step := self._repeats.shared(step))
            self.sink.send("step", trajectory_id=self._head.id, index=len(self._steps) - 1, step=step)

    def add_tool_result(self, result: ToolResult) -> None:
        with self._lock:
            self._results.append(result)
            index = len(self._results) - 1
            self.sink.send("tool_result", trajectory_id=self._head.id, index=index, result=result)

    def score(self, outcome: float | Score, *, answer: str | None = None) -> None:
        """Say how well the episode went: 1 is solved. Works after it has ended, too."""
        score = outcome if isinstance(outcome, Score) else given_score(outcome, answer)
        self._update(score=score)

    def add_reward(self, reward: float) -> None:
        """Credit the latest step with it."""
        with self._lock:
            paid = self._head.step_rewards
            *earlier, latest = [*paid, *[0.0] * (max(len(self._steps), 1) - len(paid))]
            self._update(step_rewards=[*earlier, latest + reward])

    def set_answer(self, answer: str | None) -> None:
        self._update(answer=answer)

    def finish(self, status: Status = "done", *, error: str | None = None) -> Trajectory:
        """End the episode. Only the first call counts."""
        with self._lock:
            if not self.finished:
                self._update(status=status, error=error, ended_at=time.time())
            return self.trajectory

    def _update(self, **fields: Any) -> None:
        with self._lock:
            self._head = self._head.model_copy(update=fields)
            if self.finished:
                self.sink.send("episode_end", trajectory=self.trajectory)


#: The episode that recorded agents join, set by `tracegym.episode`.
open_episode: ContextVar[Episode | None] = ContextVar("tracegym_episode", default=None)
