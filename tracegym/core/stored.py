"""What a plugin may ask of a store that it reads."""

from collections.abc import Iterator
from typing import Protocol, runtime_checkable

from tracegym.core.task import Task
from tracegym.core.trajectory import Trajectory

#: The name of the model that repeats what the recorded runs answered.
RECORDED_MODEL = "recorded"


class Traces(Protocol):
    """A trace file, as `registry().open_traces(path)` gives it."""

    def trajectories(self) -> Iterator[Trajectory]:
        """Oldest first."""

    def close(self) -> None: ...


@runtime_checkable
class Recordings(Protocol):
    """A benchmark whose tasks were run before."""

    #: How many tasks are missing because they were scored as failures and have no right answer.
    unlabelled_failures: int

    def recorded_run(self, task: Task) -> Trajectory:
        """The run that stands for the original model. Its steps may be left out."""
