"""A folder with one JSON file for each finished run."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import tracegym


class OldRecorder:
    """Events come from any thread, and in order within one episode. This one needs only the last."""

    def __init__(self, path: str):
        """`--store old-recorder:PATH` passes the path."""
        self.path = Path(path).expanduser().absolute()
        self.path.mkdir(parents=True, exist_ok=True)

    def episode_start(self, trajectory: tracegym.Trajectory) -> None:
        """The run has its id and task, and no steps yet."""

    def step(self, trajectory_id: str, index: int, step: tracegym.Step) -> None:
        """Write here too, if a run must outlive a crash."""

    def tool_result(self, trajectory_id: str, index: int, result: tracegym.ToolResult) -> None:
        """A tool call finished."""

    def episode_end(self, trajectory: tracegym.Trajectory) -> None:
        """Given the whole run, and again if its score changes."""
        draft = self.path / f"{hashlib.sha256(ascii(trajectory.id).encode()).hexdigest()[:32]}.part"
        draft.write_text(json.dumps(trajectory.model_dump(), indent=2, default=str), encoding="utf-8")
        draft.replace(draft.with_suffix(".json"))

    def trajectories(self) -> Iterator[tracegym.Trajectory]:
        """Optional. With it, `tracegym plugins check` compares what was kept with what was sent."""
        for file in sorted(self.path.glob("*.json")):
            yield tracegym.Trajectory.model_validate(json.loads(file.read_text(encoding="utf-8")))
