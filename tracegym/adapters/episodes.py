"""The episode that recorded runs write to: it reaches the store of every agent that takes part."""

import hashlib
import json
import os
import time
from collections.abc import Hashable, Mapping
from typing import Any

from tracegym.core.episode import Episode, Sink
from tracegym.core.step import Step
from tracegym.core.task import Task
from tracegym.core.trajectory import Status


def task_of(prompt: str = "", structured: Any = None) -> Task | None:
    """A task named after its content, so that runs of one prompt share an id."""
    if not prompt and structured is None:
        return None
    digest = hashlib.sha256(json.dumps([prompt, structured], sort_keys=True).encode()).hexdigest()
    return Task(id=f"task-{digest[:12]}", prompt=prompt, input=structured)


def place_of(sink: Sink) -> Hashable:
    """Equal for two sinks that write to one store."""
    path = getattr(sink.recorder, "path", sink.store)
    return os.path.realpath(path) if isinstance(path, str | os.PathLike) else id(sink.store)


class _Stores(Sink):
    """Delivers each event once to each store, and once to the listening plugins."""

    def __init__(self) -> None:
        super().__init__(None)
        self.sinks: dict[Hashable, Sink] = {}
        self._seen: set[Sink] = set()

    def add(self, sink: Sink) -> bool:
        """Whether the sink's store is new."""
        if sink.store is None or sink in self._seen:
            return False
        self._seen.add(sink)
        return self.sinks.setdefault(place_of(sink), sink) is sink

    def send(self, event: str, **arguments: Any) -> None:
        for sink in self.sinks.values():
            sink.deliver(event, arguments)
        super().send(event, **arguments)


class RecordedEpisode(Episode):
    """One run, or all the runs inside `tracegym.episode`."""

    def __init__(self, task: Task | str | None = None, tags: Mapping[str, str] | None = None) -> None:
        self._stores = _Stores()
        self._unfinished = 0
        self._last_end: tuple[Status, str | None] | None = None
        self.opened = time.monotonic_ns()
        super().__init__(self._stores, task, tags=tags)

    @property
    def stored(self) -> bool:
        return bool(self._stores.sinks)

    @property
    def empty(self) -> bool:
        return not (self._unfinished or self._last_end or self._steps or self._results)

    def also_write_to(self, sink: Sink) -> None:
        """A store that comes late is given what it missed, so that each holds the whole trajectory."""
        with self._lock:
            if not self._stores.add(sink):
                return
            sink.deliver("episode_start", {"trajectory": self._head})
            for index, step in enumerate(self._steps):
                sink.deliver("step", {"trajectory_id": self.id, "index": index, "step": step})
            for index, result in enumerate(self._results):
                sink.deliver("tool_result", {"trajectory_id": self.id, "index": index, "result": result})
            if self.finished:
                sink.deliver("episode_end", {"trajectory": self.trajectory})

    def begin_run(self, task: Task | None) -> None:
        with self._lock:
            self._unfinished += 1
            self._adopt(task)

    def end_run(self, status: Status, answer: str | None, error: str | None) -> None:
        with self._lock:
            self._unfinished -= 1
            self._last_end = (status, error)
            if answer is not None:
                self.set_answer(answer)

    def finish_as_last_run(self) -> None:
        """A caught failure is still a failure, unless a later run went well."""
        with self._lock:
            if self._unfinished:
                self.finish("interrupted", error="The episode ended before a run inside it did.")
            else:
                status, error = self._last_end or ("done", None)
                self.finish(status, error=error)

    def add_step(self, step: Step) -> None:
        with self._lock:
            if not self._steps:  # a resumed run has no input of its own, but its history has the task
                asked = [message.content or "" for message in step.messages if message.role == "user"]
                self._adopt(task_of(asked[-1]) if asked else None)
            super().add_step(step)

    def _adopt(self, task: Task | None) -> None:
        """Take the first prompt that comes, under the id that the user gave."""
        own = self._head.task
        if task is not None and not (own and own.text):
            content = {"prompt": task.prompt, "input": task.input}
            self._update(task=own.model_copy(update=content) if own else task)
