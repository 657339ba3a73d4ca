"""The stores of one recorded episode, each of which is given every event once."""

import time
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

from tracegym.adapters.recording.sinks import Listeners, Redacted, Redaction, Several, file_of, redaction_of
from tracegym.core.episode import Sink
from tracegym.core.trajectory import Trajectory


def place_of(sink: Sink) -> Hashable:
    """Equal for two sinks that write the same to the same stores."""
    if isinstance(sink, Several):
        return tuple(map(place_of, sink.parts))
    return place_of(sink.plain) if isinstance(sink, Redacted) else file_of(sink), redaction_of(sink)


class Stores(Sink):
    """Silent until `start`, because an episode that resumes a paused one takes that one's id."""

    def __init__(self) -> None:
        super().__init__(None)
        self.sinks: dict[Hashable, Sink] = {}
        self.started = False
        self._seen: set[Sink] = set()
        self._redactions: list[Redaction] = []
        self._listeners: Sink = Listeners()
        #: The key by which the episode was resumed, and the trajectory as it was then.
        self._resumed: tuple[str, Trajectory] | None = None
        self._claimed: dict[Sink, Trajectory] = {}

    def add(self, sink: Sink) -> list[Sink]:
        """Returns a sink for each of its stores that is new."""
        if sink in self._seen:
            return []
        self._seen.add(sink)
        if isinstance(sink, Redacted):
            self._redact(sink.redaction)
            return self.add(sink.plain)
        if isinstance(sink, Several):
            return [added for part in sink.parts for added in self.add(part)]
        if sink.store is None:
            return []
        if known := self.sinks.get(place := file_of(sink)):
            if (asked := redaction_of(sink)) and asked != redaction_of(known):
                self.sinks[place] = Redacted(known, asked)
            return []
        self.sinks[place] = reduce(Redacted, self._redactions, sink)
        return [self.sinks[place]]

    def _redact(self, redaction: Redaction) -> None:
        if redaction not in self._redactions:
            self._redactions.append(redaction)
            self.sinks = {place: Redacted(sink, redaction) for place, sink in self.sinks.items()}
            self._listeners = Redacted(self._listeners, redaction)

    def send(self, event: str, **arguments: Any) -> None:
        if self.started:
            for sink in self.sinks.values():
                sink.deliver(event, arguments)
            self._listeners.deliver(event, arguments)

    def claim(self, keys: Sequence[str]) -> tuple[str, Trajectory] | None:
        """The first of `keys` under which a store has a paused trajectory, and that trajectory."""
        for key in keys:
            # A store that has the run unredacted goes first, so that it keeps it so.
            for sink in sorted(self.sinks.values(), key=lambda sink: redaction_of(sink) is not None):
                if (found := _claim(sink, key)) is not None:
                    self._resumed, self._claimed[sink] = (key, found), found
                    return self._resumed
        return None

    def start(self, trajectory: Trajectory) -> None:
        self.started = True
        for sink in self.sinks.values():
            self.catch_up(sink, trajectory)
        self._listeners.deliver("episode_start", {"trajectory": _head_of(trajectory)})

    def catch_up(self, sink: Sink, trajectory: Trajectory) -> None:
        """Give a store what it lacks, so that each holds the whole trajectory."""
        held = self._claimed.pop(sink, None) or self._claim_too(sink)
        if held is None:
            held = _head_of(trajectory)
            sink.deliver("episode_start", {"trajectory": held})
        for event, name, whole, known in (
            ("step", "step", trajectory.steps, held.steps),
            ("tool_result", "result", trajectory.tool_results, held.tool_results),
        ):
            for index in range(len(known), len(whole)):
                sink.deliver(event, {"trajectory_id": trajectory.id, "index": index, name: whole[index]})
        if trajectory.status != "running":
            sink.deliver("episode_end", {"trajectory": trajectory})

    def _claim_too(self, sink: Sink) -> Trajectory | None:
        if self._resumed is None:
            return None
        key, paused = self._resumed
        held = _claim(sink, key, paused.id)
        if held is None and hasattr(sink.recorder, "resume"):
            # It has none of the run, or has it as of an earlier pause. An end fills in whatever is missing.
            _pause(sink, paused, key)
            held = _claim(sink, key, paused.id)
        return held


def _head_of(trajectory: Trajectory) -> Trajectory:
    return trajectory.model_copy(update={"steps": [], "tool_results": []})


def _claim(sink: Sink, key: str, id: str | None = None) -> Trajectory | None:
    """With `id`, any other trajectory that has the key is left paused."""
    sink.deliver(None, {})
    if not hasattr(sink.recorder, "resume"):
        return None
    found: Trajectory | None = sink.deliver("resume", {"key": key})
    if found is None or id in (None, found.id):
        return found
    _pause(sink, found, key)
    return None


def _pause(sink: Sink, trajectory: Trajectory, key: str) -> None:
    fields = {"status": "paused", "resume_keys": trajectory.resume_keys or [key], "ended_at": time.time()}
    sink.deliver("episode_end", {"trajectory": trajectory.model_copy(update=fields)})
