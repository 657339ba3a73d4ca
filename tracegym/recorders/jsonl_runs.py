"""Gathers the events of a JSONL trace into runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tracegym.core.errors import warn
from tracegym.core.step import Step
from tracegym.core.trajectory import ToolResult, Trajectory
from tracegym.recorders.events import Event, malformed, read_events
from tracegym.recorders.packing import Packed
from tracegym.recorders.pauses import paused_at
from tracegym.recorders.summary import Summary
from tracegym.recorders.unpacking import MALFORMED, sources, unpack_step


@dataclass
class Run:
    head: Trajectory
    #: Still packed, each with its line number, so that memory is in proportion to the file.
    steps: dict[int, tuple[int, Packed]] = field(default_factory=dict)
    calls: dict[int, int] = field(default_factory=dict)
    results: dict[int, ToolResult] = field(default_factory=dict)
    counts: tuple[int, int] = (0, 0)
    #: The end times of the pauses from which it went on.
    resumed: set[float | None] = field(default_factory=set)

    def take(self, number: int, event: Event) -> None:
        index = event.index or 0
        if event.event == "step":
            self.calls[index] = len(event.data["output"].get("tool_calls") or [])
            self.steps[index] = (number, event.data)
        elif event.event == "tool_result":
            self.results[index] = ToolResult.model_validate(event.data)
        else:
            self._take_head(Trajectory.model_validate(event.data | {"id": event.id}), event)

    def _take_head(self, head: Trajectory, event: Event) -> None:
        if event.event == "start" and self.resumed and (not event.counts or event.counts < self.counts):
            return  # from an older copy of the trace, joined on
        if event.event == "start" and event.counts and self.head.status == "paused":
            self.resumed.add(self.head.ended_at)
        elif head.status == "paused" and head.ended_at is not None and head.ended_at in self.resumed:
            # Whoever paused the run may still score it after another has resumed it.
            self.head = self.head.model_copy(update={"score": head.score or self.head.score})
            return
        status = "interrupted" if head.status == "running" else head.status
        self.head = head.model_copy(update={"status": status, "score": head.score or self.head.score})
        self.counts = event.counts or self.counts

    def rebuild(self, path: Path) -> Trajectory:
        steps: dict[int, Step] = {}
        for index, (number, packed) in sorted(self.steps.items()):
            try:
                steps[index] = unpack_step(packed, steps)
            except MALFORMED as error:
                raise malformed(f"Line {number} of {path}", error) from error
        results = [self.results[index] for index in sorted(self.results)]
        return self.head.model_copy(update={"steps": [*steps.values()], "tool_results": results})

    def drop_orphans(self) -> tuple[int, int]:
        """Drop steps that copy from a lost one. Returns how many steps and tool results are missing."""
        steps = max(self.counts[0], max(self.steps, default=-1) + 1)
        results = max(self.counts[1], max(self.results, default=-1) + 1)
        for index in sorted(self.steps):
            if not all(source in self.steps for source in sources(self.steps[index][1])):
                del self.steps[index], self.calls[index]
        return steps - len(self.steps), results - len(self.results)

    @property
    def time(self) -> float:
        started = self.head.started_at
        return started if started and math.isfinite(started) else 0.0

    @property
    def summary(self) -> Summary:
        return Summary(
            id=self.head.id,
            task=self.head.task.id if self.head.task else None,
            status=self.head.status,
            origin=self.head.origin,
            started_at=self.time or None,
            model_turns=len(self.steps),
            tool_calls=sum(self.calls.values()),
            tool_results=len(self.results),
            outcome=self.head.score.outcome if self.head.score else None,
        )


def gather(path: Path, events: Iterable[tuple[int, Event]]) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for number, event in events:
        if event.id not in runs:
            runs[event.id] = Run(Trajectory(id=event.id, status="interrupted"))
        try:
            runs[event.id].take(number, event)
        except MALFORMED as error:
            raise malformed(f"Line {number} of {path}", error) from error
    return runs


def newest_paused(path: Path, key: str) -> Trajectory | None:
    """The run that `key` resumes. Of the other runs, only the ends and resumptions are parsed."""
    heads = [run.head for run in gather(path, read_events(path, quiet=True, holding='"counts"')).values()]
    waiting = [head for head in reversed(heads) if head.status == "paused" and key in head.resume_keys]
    if not waiting:
        return None
    id = max(waiting, key=paused_at).id
    # JSON has several spellings for other characters.
    events = read_events(path, quiet=True, holding=id if id.isascii() and id.isalnum() else "")
    run = gather(path, (each for each in events if each[1].id == id))[id]
    if any(run.drop_orphans()):
        warn(f"The paused trajectory {id!r} cannot be continued: lines are missing from {path}.")
        return None
    return run.rebuild(path)
