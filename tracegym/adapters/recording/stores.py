"""The stores of one recorded episode, each of which is given every event once."""

import os
import time
from collections.abc import Hashable, Iterable, Sequence

from tracegym.core.episode import (
    Event,
    EventRecorder,
    Listeners,
    Located,
    Redacting,
    Redaction,
    Resumable,
    SafeRecorder,
    Sink,
    layers,
)
from tracegym.core.trajectory import Trajectory


class Stores(EventRecorder):
    """Joins the sinks of all the agents in an episode. A redaction that one sink has holds for them all.

    It is silent until `start`, because an episode that resumes a paused one takes that one's id.
    """

    def __init__(self) -> None:
        #: All that were added.
        self.sinks: list[Sink] = []
        self.started = False
        self._by_file: dict[Hashable, SafeRecorder] = {}
        self._listeners = SafeRecorder(Listeners())
        self._redactions: list[Redaction] = []
        #: The key by which the episode was resumed, and the trajectory as it was then.
        self._resumed: tuple[str, Trajectory] | None = None
        self._claimed: dict[SafeRecorder, Trajectory] = {}

    def receive(self, event: Event) -> None:
        if self.started:
            for recorder in (*self._by_file.values(), self._listeners):
                recorder.receive(event)

    def add(self, sink: Sink) -> list[SafeRecorder]:
        """Returns each of its stores that is new."""
        if sink in self.sinks:
            return []
        self.sinks.append(sink)
        if sink.redaction and sink.redaction not in self._redactions:
            self._redactions.append(sink.redaction)
            self._by_file = {file: _behind([sink.redaction], each) for file, each in self._by_file.items()}
            self._listeners = _behind([sink.redaction], self._listeners)
        new = []
        for store in sink.stores:
            if known := self._by_file.get(file := _file_of(store)):
                lacking = [each for each in _redactions_of(store) if each not in _redactions_of(known)]
                self._by_file[file] = _behind(lacking, known)
            else:
                self._by_file[file] = _behind(self._redactions, store)
                new.append(file)
        return [self._by_file[file] for file in new]

    def claim(self, keys: Sequence[str]) -> tuple[str, Trajectory] | None:
        """The first of `keys` under which a store has a paused trajectory, and that trajectory."""
        for key in keys:
            # A store that has the run unredacted goes first, so that it keeps it so.
            for store in sorted(self._by_file.values(), key=lambda store: bool(_redactions_of(store))):
                if (found := store.resume(key)) is not None:
                    self._resumed, self._claimed[store] = (key, found), found
                    return self._resumed
        return None

    def start(self, trajectory: Trajectory) -> None:
        self.started = True
        for store in self._by_file.values():
            self.catch_up(store, trajectory)
        self._listeners.episode_start(_head_of(trajectory))

    def catch_up(self, store: SafeRecorder, trajectory: Trajectory) -> None:
        """Give a store what it lacks, so that each holds the whole trajectory."""
        held = self._claimed.pop(store, None) or self._claim_too(store)
        if held is None:
            store.episode_start(held := _head_of(trajectory))
        for index in range(len(held.steps), len(trajectory.steps)):
            store.step(trajectory.id, index, trajectory.steps[index])
        for index in range(len(held.tool_results), len(trajectory.tool_results)):
            store.tool_result(trajectory.id, index, trajectory.tool_results[index])
        if trajectory.status != "running":
            store.episode_end(trajectory)

    def _claim_too(self, store: SafeRecorder) -> Trajectory | None:
        if self._resumed is None:
            return None
        key, paused = self._resumed
        held = _claim_only(store, key, paused.id)
        if held is None and all(isinstance(layer, Resumable) for layer in layers(store)):
            # It has none of the run, or has it as of an earlier pause. An end fills in whatever is missing.
            _pause(store, paused, key)
            held = _claim_only(store, key, paused.id)
        return held


def place_of(sink: Sink) -> Hashable:
    """Equal for two sinks that write the same to the same stores."""
    return sink.redaction, *((_file_of(store), *_redactions_of(store)) for store in sink.stores)


def _file_of(store: SafeRecorder) -> Hashable:
    """Equal for two ways to one store."""
    *_, own = layers(store)
    path = own.path if isinstance(own, Located) else store.store
    return os.path.realpath(path) if isinstance(path, str | os.PathLike) else id(own)


def _redactions_of(store: SafeRecorder) -> list[Redaction]:
    return [layer.redaction for layer in layers(store) if isinstance(layer, Redacting)]


def _behind(redactions: Iterable[Redaction], recorder: SafeRecorder) -> SafeRecorder:
    for redaction in redactions:
        recorder = SafeRecorder(redaction(recorder))
    return recorder


def _head_of(trajectory: Trajectory) -> Trajectory:
    return trajectory.model_copy(update={"steps": [], "tool_results": []})


def _claim_only(store: SafeRecorder, key: str, id: str) -> Trajectory | None:
    """Any other trajectory that has the key is left paused."""
    found = store.resume(key)
    if found is None or found.id == id:
        return found
    _pause(store, found, key)
    return None


def _pause(store: SafeRecorder, trajectory: Trajectory, key: str) -> None:
    fields = {"status": "paused", "resume_keys": trajectory.resume_keys or [key], "ended_at": time.time()}
    store.episode_end(trajectory.model_copy(update=fields))
