"""Reads a JSONL trace back as trajectories, with the reading methods of a `Store`."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from tracegym.core.errors import warn
from tracegym.core.step import Step
from tracegym.core.trajectory import Status, ToolResult, Trajectory
from tracegym.recorders.events import Event, malformed, read_events
from tracegym.recorders.opening import locate
from tracegym.recorders.packing import Packed
from tracegym.recorders.summary import Stats, Summary, add_up, check_filters, only_match
from tracegym.recorders.unpacking import MALFORMED, sources, unpack_step


@dataclass
class _Run:
    head: Trajectory
    #: Still packed, each with its line number, so that memory is in proportion to the file.
    steps: dict[int, tuple[int, Packed]] = field(default_factory=dict)
    calls: dict[int, int] = field(default_factory=dict)
    results: dict[int, ToolResult] = field(default_factory=dict)
    counts: tuple[int, int] = (0, 0)

    def take(self, number: int, event: Event) -> None:
        index = event.index or 0
        if event.event == "step":
            self.calls[index] = len(event.data["output"].get("tool_calls") or [])
            self.steps[index] = (number, event.data)
        elif event.event == "tool_result":
            self.results[index] = ToolResult.model_validate(event.data)
        else:
            head = Trajectory.model_validate(event.data | {"id": event.id})
            status = "interrupted" if head.status == "running" else head.status
            self.head = head.model_copy(update={"status": status, "score": head.score or self.head.score})
            self.counts = event.counts or self.counts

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


class JsonlReader:
    """The file as it was when it was opened. A run with no end there is `interrupted`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = locate(path, create=False)
        runs: dict[str, _Run] = {}
        for number, event in read_events(self.path):
            if event.id not in runs:
                runs[event.id] = _Run(Trajectory(id=event.id, status="interrupted"))
            try:
                runs[event.id].take(number, event)
            except MALFORMED as error:
                raise malformed(f"Line {number} of {self.path}", error) from error
        for id, run in runs.items():
            steps, results = run.drop_orphans()
            if steps or results:
                warn(
                    f"The trajectory {id!r} lacks {steps} of its steps and {results} of its tool results: "
                    f"lines are missing from {self.path}."
                )
        self._runs = dict(sorted(runs.items(), key=lambda item: item[1].time))

    def trajectories(
        self,
        *,
        task: str | None = None,
        status: Status | None = None,
        scored: bool | None = None,
        limit: int | None = None,
    ) -> Iterator[Trajectory]:
        """Oldest first, rebuilt one at a time."""
        chosen = self.summaries(task=task, status=status, scored=scored, limit=limit)
        return (self._rebuild(self._runs[summary.id]) for summary in chosen)

    def summaries(
        self,
        *,
        task: str | None = None,
        status: Status | None = None,
        scored: bool | None = None,
        limit: int | None = None,
        offset: int = 0,
        newest_first: bool = False,
    ) -> list[Summary]:
        check_filters(status, limit, offset)
        chosen = [
            each
            for each in (run.summary for run in self._runs.values())
            if (task is None or each.task == str(task))
            and status in (None, each.status)
            and scored in (None, each.outcome is not None)
        ]
        return chosen[:: -1 if newest_first else 1][offset:][:limit]

    def get(self, id: str) -> Trajectory:
        """The trajectory with this id, or the only one whose id begins so."""
        matches = sorted(each for each in self._runs if each.startswith(id))
        return self._rebuild(self._runs[only_match(id, matches, self.path)])

    def stats(self) -> Stats:
        return add_up(
            (
                s.status,
                1,
                s.model_turns,
                s.tool_calls,
                s.tool_results,
                s.outcome is not None,
                (s.outcome or 0) >= 1,
            )
            for s in self.summaries()
        )

    def __len__(self) -> int:
        return len(self._runs)

    def close(self) -> None:
        """The file is not kept open; this lets callers treat both kinds alike."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _rebuild(self, run: _Run) -> Trajectory:
        steps: dict[int, Step] = {}
        for index, (number, packed) in sorted(run.steps.items()):
            try:
                steps[index] = unpack_step(packed, steps)
            except MALFORMED as error:
                raise malformed(f"Line {number} of {self.path}", error) from error
        results = [run.results[index] for index in sorted(run.results)]
        return run.head.model_copy(update={"steps": [*steps.values()], "tool_results": results})
