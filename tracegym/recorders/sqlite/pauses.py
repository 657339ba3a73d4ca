"""Pausing and resuming, as the store and the JSONL trace both do it."""

import math
from collections.abc import Iterable

from tracegym.core.trajectory import Trajectory


def paused_at(trajectory: Trajectory) -> float:
    """Of several runs that wait on one key, the one that paused last is resumed."""
    when = trajectory.ended_at or trajectory.started_at or 0.0
    return when if math.isfinite(when) else 0.0


def resumed(trajectory: Trajectory, keys: Iterable[str] = ()) -> Trajectory:
    """A paused trajectory as it is once it runs again."""
    return trajectory.model_copy(
        update={"status": "running", "resume_keys": [*keys], "ended_at": None, "error": None}
    )
