"""A trajectory while it is being written, and the way that its events take to a store.

An `Episode` makes an `Event` of each thing that happens and gives it to a `Sink`. The sink passes it to a
`Recorder` for each store, and to one for the plugins that listen. Whatever else happens on the way, such as
redaction, is a recorder around another.
"""

import os
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast, runtime_checkable

from pydantic import ConfigDict, Field

from tracegym.core.errors import describe, warn
from tracegym.core.message import Message
from tracegym.core.protocols import Recorder
from tracegym.core.registry import registry
from tracegym.core.trajectory import (
    Origin,
    Reply,
    Score,
    Status,
    Step,
    Task,
    ToolResult,
    Trajectory,
    given_score,
)

T = TypeVar("T")


#: A path (`.jsonl` for JSON Lines, any other for SQLite), `recorder-name:path`, or a recorder.
StoreSpec = str | os.PathLike[str] | Recorder
#: One store, several, or none.
StoreSpecs = StoreSpec | Sequence[StoreSpec] | None
#: Makes a recorder redact. It is hashable, and equal to one that does the same.
Redaction = Callable[[Recorder], Recorder]


@runtime_checkable
class Resumable(Protocol):
    """A recorder in which a paused run can go on. Optional."""

    def resume(self, key: str) -> Trajectory | None:
        """Claim the run that paused last with this key."""


@runtime_checkable
class Located(Protocol):
    """A recorder that says where it writes, so that two for one file do not both write a run. Optional."""

    @property
    def path(self) -> str | os.PathLike[str]: ...


@runtime_checkable
class Redacting(Protocol):
    """A recorder that redacts, and can make another do the same. Optional."""

    @property
    def redaction(self) -> Redaction: ...


@runtime_checkable
class Amendable(Protocol):
    """A recorder that can add a second reply to a step that it has already. Optional."""

    def second_reply(self, trajectory: Trajectory, index: int) -> None:
        """Step `index` has got its `second`. The run may have ended, gone on elsewhere, or been deleted."""


@runtime_checkable
class Closable(Protocol):
    """A recorder that is to be closed by whoever opened it. Optional."""

    def close(self) -> None: ...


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


def each_store(stores: StoreSpecs) -> list[StoreSpec]:
    if isinstance(stores, list | tuple) and not isinstance(stores, Recorder):  # a recorder may be a list
        return list(stores)
    return [] if stores is None else [cast("StoreSpec", stores)]


class PendingStep(Step):
    """A step whose second reply is still being made. Whoever stores one takes it apart with `settled`."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    #: It never raises, and gives None if no reply comes.
    later: Future[Reply | None] = Field(exclude=True)

    @classmethod
    def of(cls, step: Step, later: Future[Reply | None] | None) -> Step:
        return step if later is None else cls.model_construct(**{**vars(step), "later": later})


def settled(step: Step) -> tuple[Step, Future[Reply | None] | None]:
    """The step as it can be stored now, and its second reply if that is yet to come."""
    if not isinstance(step, PendingStep):
        return step, None
    fields = {name: getattr(step, name) for name in Step.model_fields}
    if not step.later.done():
        return Step.model_construct(**fields), step.later
    return Step.model_construct(**{**fields, "second": step.later.result()}), None


def with_second(trajectory: Trajectory, index: int, reply: Reply) -> Trajectory:
    steps = [*trajectory.steps]
    steps[index] = steps[index].model_copy(update={"second": reply})
    return trajectory.model_copy(update={"steps": steps})


@dataclass(frozen=True)
class EpisodeStarted:
    trajectory: Trajectory

    def send_to(self, recorder: Recorder) -> None:
        recorder.episode_start(self.trajectory)


@dataclass(frozen=True)
class StepAdded:
    trajectory_id: str
    index: int
    step: Step

    def send_to(self, recorder: Recorder) -> None:
        recorder.step(self.trajectory_id, self.index, self.step)


@dataclass(frozen=True)
class ToolResultAdded:
    trajectory_id: str
    index: int
    result: ToolResult

    def send_to(self, recorder: Recorder) -> None:
        recorder.tool_result(self.trajectory_id, self.index, self.result)


@dataclass(frozen=True)
class EpisodeEnded:
    trajectory: Trajectory

    def send_to(self, recorder: Recorder) -> None:
        recorder.episode_end(self.trajectory)


@dataclass(frozen=True)
class SecondAdded:
    """It has the whole run, since any part of that may show that a word of the reply is a secret."""

    trajectory: Trajectory
    index: int

    def send_to(self, recorder: Recorder) -> None:
        if isinstance(recorder, Amendable):
            recorder.second_reply(self.trajectory, self.index)


#: One call of a recorder's method, as a value that can be kept, pickled and sent to any recorder.
Event = EpisodeStarted | StepAdded | ToolResultAdded | EpisodeEnded | SecondAdded


class EventRecorder(ABC):
    """A recorder that treats all events alike, and so needs one method for them all."""

    @abstractmethod
    def receive(self, event: Event) -> None: ...

    def episode_start(self, trajectory: Trajectory) -> None:
        self.receive(EpisodeStarted(trajectory))

    def step(self, trajectory_id: str, index: int, step: Step) -> None:
        self.receive(StepAdded(trajectory_id, index, step))

    def tool_result(self, trajectory_id: str, index: int, result: ToolResult) -> None:
        self.receive(ToolResultAdded(trajectory_id, index, result))

    def episode_end(self, trajectory: Trajectory) -> None:
        self.receive(EpisodeEnded(trajectory))

    def second_reply(self, trajectory: Trajectory, index: int) -> None:
        self.receive(SecondAdded(trajectory, index))


class RecorderWrapper:
    """A recorder that passes every run on to `recorder`, and so can do whatever that one can."""

    #: None while its store is not open.
    recorder: Recorder | None


def layers(recorder: Recorder | None) -> Iterator[Recorder]:
    """A recorder and each one that it wraps, down to the store's own."""
    while recorder is not None:
        yield recorder
        recorder = recorder.recorder if isinstance(recorder, RecorderWrapper) else None


class SafeRecorder(EventRecorder, RecorderWrapper):
    """Opens a store and writes to it. It warns of a failure, and never raises."""

    def __init__(self, store: StoreSpec, *, lazy: bool = False) -> None:
        """A `lazy` one makes no file before it has an event."""
        self.store = store
        self.recorder = None if isinstance(store, str | os.PathLike) else store
        self._lock = threading.Lock()
        self._last_failure: str | None = None
        if not lazy:  # opened now, so that a relative path keeps its meaning if the program changes folder
            self._attempt(lambda _: None)

    def receive(self, event: Event) -> None:
        self._attempt(event.send_to)

    def resume(self, key: str) -> Trajectory | None:
        return self._attempt(lambda store: store.resume(key) if isinstance(store, Resumable) else None)

    def __repr__(self) -> str:
        return str(self.store)

    def _attempt(self, action: Callable[[Recorder], T]) -> T | None:
        try:
            with self._lock:
                if self.recorder is None:
                    self.recorder = open_recorder(self.store)
            return action(self.recorder)
        except Exception as error:  # noqa: BLE001 - no fault of a recorder may reach the agent
            if describe(error) != self._last_failure:
                self._last_failure = describe(error)
                warn(f"tracegym cannot record to {self.store}: {describe(error)}")
            return None


class Listeners:
    """The plugins that listen to events, as a recorder."""

    def episode_start(self, trajectory: Trajectory) -> None:
        registry().emit("episode_start", trajectory=trajectory)

    def step(self, trajectory_id: str, index: int, step: Step) -> None:
        registry().emit("step", trajectory_id=trajectory_id, index=index, step=step)

    def tool_result(self, trajectory_id: str, index: int, result: ToolResult) -> None:
        registry().emit("tool_result", trajectory_id=trajectory_id, index=index, result=result)

    def episode_end(self, trajectory: Trajectory) -> None:
        registry().emit("episode_end", trajectory=trajectory)

    def __repr__(self) -> str:
        return "the plugins that listen"


class EventBuffer(EventRecorder):
    """Holds events, so that they can be sent on later or from another process."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def receive(self, event: Event) -> None:
        self.events.append(event)


class FanOut(EventRecorder):
    """Gives each event to several recorders, in order. One that raises keeps it from those after it."""

    def __init__(self, recorders: Sequence[Recorder]) -> None:
        self._recorders = recorders

    def receive(self, event: Event) -> None:
        for recorder in self._recorders:
            event.send_to(recorder)


class Sink(FanOut):
    """Gives each event to some stores and then to the plugins that listen. It warns, and never raises."""

    def __init__(
        self,
        store: StoreSpecs,
        *,
        redaction: Redaction | None = None,
        listeners: bool = True,
        lazy: bool = False,
    ) -> None:
        """`redaction` holds for every store and for the listeners. `lazy` is as for a `SafeRecorder`."""
        self.store, self.redaction = store, redaction
        #: Each store as it was given, without `redaction`.
        self.stores = [SafeRecorder(each, lazy=lazy) for each in each_store(store)]
        plain = [*self.stores, SafeRecorder(Listeners())] if listeners else self.stores
        self._safe = [SafeRecorder(redaction(each)) for each in plain] if redaction else plain
        super().__init__(self._safe)

    @property
    def recorder(self) -> Recorder | None:
        """That of its store, if it has just one and that is open. It redacts if the sink does."""
        return self._safe[0].recorder if len(self.stores) == 1 else None

    def flush(self) -> None:
        """Give the stores and listeners what `redaction` still holds back, of runs that have not ended."""
        for each in self._safe if self.redaction else ():
            if isinstance(each.recorder, Closable):
                each.recorder.close()


class Episode:
    """Collects one trajectory and tells `sink` of each part as it happens. Threads may share it."""

    def __init__(
        self,
        sink: EventRecorder,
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
        sink.receive(EpisodeStarted(self._head))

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
        step, later = settled(step)
        with self._lock:
            index = len(self._steps)
            self._steps.append(step := self._repeats.shared(step))
            self.sink.receive(StepAdded(self._head.id, index, step))
        if later is not None:
            later.add_done_callback(partial(self._add_second, index))

    def _add_second(self, index: int, later: Future[Reply | None]) -> None:
        if reply := later.result():
            with self._lock:
                trajectory = with_second(self.trajectory, index, reply)
                self._steps[index] = trajectory.steps[index]
                self.sink.receive(SecondAdded(trajectory, index))

    def add_tool_result(self, result: ToolResult) -> None:
        with self._lock:
            self._results.append(result)
            self.sink.receive(ToolResultAdded(self._head.id, len(self._results) - 1, result))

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
                self.sink.receive(EpisodeEnded(self.trajectory))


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


#: The episode that recorded agents join, set by `tracegym.episode`.
open_episode: ContextVar[Episode | None] = ContextVar("tracegym_episode", default=None)
