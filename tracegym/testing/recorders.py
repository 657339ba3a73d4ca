"""The checks of a recorder, which is given made-up episodes."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from tracegym.core.errors import InputError
from tracegym.core.protocols import Recorder
from tracegym.core.registry import registry
from tracegym.core.trajectory import Score, Trajectory
from tracegym.testing.report import Failed, Skipped, shown
from tracegym.testing.samples import ask_doors, awkward_episodes, episode, say, usual_episodes
from tracegym.testing.subject import Subject

_EVENTS = ("episode_start", "step", "tool_result", "episode_end")


@dataclass
class Target:
    make: Callable[[str], Recorder]
    scratch: Path
    #: Where the user asked it to write, as an address. Otherwise each check has a new path.
    given: str | None
    numbers: Iterator[int] = field(default_factory=count)

    def place(self) -> str:
        return self.given or str(self.scratch / f"traces-{next(self.numbers)}")

    @contextmanager
    def open(self, place: str) -> Iterator[Recorder]:
        recorder = self.make(place)
        try:
            yield recorder
        finally:
            getattr(recorder, "close", lambda: None)()

    def expect(self, place: str, runs: Sequence[Trajectory], remedy: str) -> None:
        found = {run.id: run for run in self._read(place)}
        for run in runs:
            if run.id not in found:
                raise Failed(f"The run {run.id!r} was not read back.", remedy)
            for part, value in run:
                if (read := getattr(found[run.id], part)) != value:
                    raise Failed(f"The {part} of run {run.id!r} came back as {shown(read)}.", remedy)

    def _read(self, place: str) -> list[Trajectory]:
        with self.open(place) as recorder:
            if read := getattr(recorder, "trajectories", None):
                return list(read())
        try:
            with closing(registry().open_traces(place)) as traces:
                return list(traces.trajectories())
        except InputError:
            raise Skipped("It only writes: it has no `trajectories`, and no plugin opens its file.") from None


def prepare(subject: Subject) -> Target:
    if subject.argument and os.path.lexists(os.path.expanduser(subject.argument)):  # noqa: PTH111
        raise InputError(
            f"{subject.argument} exists, and the check writes made-up runs. Give the name alone."
        )
    target = Target(subject.load(), subject.scratch, subject.argument)
    try:
        with target.open(target.place()) as recorder:
            missing = [event for event in _EVENTS if not callable(getattr(recorder, event, None))]
    except InputError as error:
        if subject.argument:
            raise
        raise Skipped(f"It refuses a path, so check it as NAME:ADDRESS. It says: {error}") from None
    if missing:
        raise Failed(
            f"It has no method {' or '.join(missing)}.",
            "Define all those of tracegym.core.protocols.Recorder.",
        )
    return target


def _send(recorder: Recorder, run: Trajectory) -> None:
    """The events of the run, in the order in which an episode sends them."""
    recorder.episode_start(Trajectory(id=run.id, task=run.task, started_at=run.started_at))
    results = enumerate(run.tool_results)
    for index, step in enumerate(run.steps):
        recorder.step(run.id, index, step)
        for _ in step.output.tool_calls:
            recorder.tool_result(run.id, *next(results))
    recorder.episode_end(run)


def _write(target: Target, runs: Sequence[Trajectory], place: str | None = None) -> str:
    with target.open(place := place or target.place()) as recorder:
        for run in runs:
            _send(recorder, run)
    return place


def every_event_is_taken(target: Target) -> str:
    runs = [*usual_episodes().values(), *awkward_episodes().values()]
    _write(target, runs)
    return f"{len(runs)} episodes."


def runs_read_back_whole(target: Target) -> None:
    runs = [*usual_episodes().values(), *awkward_episodes().values()]
    target.expect(_write(target, runs), runs, "Keep every field, as Trajectory.model_dump_json() does.")


def a_late_score_replaces_the_first(target: Target) -> None:
    run = episode("late", [say("open")], 0)
    scored = run.model_copy(update={"score": Score(outcome=1)})
    with target.open(place := target.place()) as recorder:
        _send(recorder, run)
        recorder.episode_end(scored)
    target.expect(place, [scored], "Let a second `episode_end` replace the first.")


def earlier_runs_are_kept(target: Target) -> None:
    first, second = episode("first", [say("open")]), episode("second", [say("open")])
    place = _write(target, [second], _write(target, [first]))
    target.expect(place, [first, second], "Add to what is there when it is opened again.")


def threads_may_write_at_once(target: Target) -> str:
    runs = [episode(f"thread-{number}", [ask_doors(1), say("open")]) for number in range(32)]
    with target.open(place := target.place()) as recorder, ThreadPoolExecutor(8) as pool:
        list(pool.map(partial(_send, recorder), runs))
    try:
        target.expect(place, runs, "Hold a lock while writing.")
    except Skipped:
        return "32 episodes on 8 threads, not read back."
    return "32 episodes on 8 threads."


CHECKS = [
    every_event_is_taken,
    runs_read_back_whole,
    a_late_score_replaces_the_first,
    earlier_runs_are_kept,
    threads_may_write_at_once,
]
