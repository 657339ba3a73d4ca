"""A recorder for `--keep-solved`, which passes on only verified solves, each once."""

import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from tracegym.core.hashing import value_hash
from tracegym.core.message import parsed
from tracegym.core.protocols import Recorder
from tracegym.core.splits import likeness
from tracegym.core.trajectory import Step, ToolResult, Trajectory
from tracegym.recorders.sqlite.store import Store
from tracegym.recorders.traces import open_read_only


class SolvesOnly:
    """A recorder that passes on only verified solves, each once. Those in the file at `path` count too."""

    def __init__(self, recorder: Recorder, path: Path | None, on_duplicate: Callable[[str], None]) -> None:
        self._recorder, self._on_duplicate, self._lock = recorder, on_duplicate, threading.Lock()
        self._seen = set[str]()
        if path is not None and path.is_file():
            with closing(open_read_only(path)) as traces:
                runs = traces.trajectories(status="done", scored=True)
                self._seen = {_route(run) for run in runs if run.solved}

    def episode_start(self, trajectory: Trajectory) -> None:
        """Waits for the end."""

    def step(self, trajectory_id: str, index: int, step: Step) -> None:
        """Waits for the end."""

    def tool_result(self, trajectory_id: str, index: int, result: ToolResult) -> None:
        """Waits for the end."""

    def episode_end(self, trajectory: Trajectory) -> None:
        if trajectory.solved:
            with self._lock:
                if (route := _route(trajectory)) in self._seen:
                    self._on_duplicate(trajectory.id)
                else:
                    self._write(trajectory)
                    self._seen.add(route)

    def __repr__(self) -> str:
        return repr(self._recorder)

    def _write(self, run: Trajectory) -> None:
        if isinstance(self._recorder, Store):
            self._recorder.episode_end(run)  # all of it, in one transaction
            return
        head = {name: getattr(run, name) for name in ("id", "task", "origin", "tags", "started_at")}
        self._recorder.episode_start(Trajectory(**head))
        for index, step in enumerate(run.steps):
            self._recorder.step(run.id, index, step)
        for index, result in enumerate(run.tool_results):
            self._recorder.tool_result(run.id, index, result)
        self._recorder.episode_end(run)


def _route(run: Trajectory) -> str:
    """Equal for the same prompt, calls and results. With no call, for the same prompt and replies."""
    asked = run.task and (likeness(run.task), run.task.split)
    calls = [(call.name, parsed(call.arguments)) for step in run.steps for call in step.output.tool_calls]
    results = sorted(result.content for result in run.tool_results)
    # In a step-by-step environment, the replies that the last request holds were actions.
    actions = [each.content for step in run.steps[-1:] for each in step.messages if each.role == "assistant"]
    said = None if calls else [(each or "").casefold().split() for each in (*actions, run.answer)]
    return value_hash(asked, calls, results, said)
