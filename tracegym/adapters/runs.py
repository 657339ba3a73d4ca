"""One run of a recorded agent: which episode it belongs to, and how it ends."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tracegym.adapters.episodes import RecordedEpisode
from tracegym.core.episode import Sink, open_episode
from tracegym.core.errors import describe, warn
from tracegym.core.task import Task
from tracegym.core.trajectory import Status


class Run:
    """Part of the run that it was started from, else of the open episode, else an episode of its own."""

    def __init__(self, within: "Within", sinks: Iterable[Sink], task: Task | None, agent: str = "") -> None:
        self.agent = agent
        self.opened = time.monotonic_ns()
        self._ended = False
        self._alone = within is None
        self._root = within.root if isinstance(within, Run) else None
        self.episode: RecordedEpisode = (
            within.episode if isinstance(within, Run) else within or RecordedEpisode(task)
        )
        if self.root is self:
            self.episode.begin_run(task)
        for sink in sinks:
            self.episode.also_write_to(sink)

    @property
    def root(self) -> "Run":
        """The outermost run that this one is part of."""
        return self._root or self

    @property
    def finished(self) -> bool:
        return self.root._ended

    def end(self, status: Status = "done", *, answer: str | None = None, error: str | None = None) -> None:
        """Only the first call counts. How a sub-agent ended is its caller's business."""
        if self._ended:
            return
        self._ended = True
        if self.root is self:
            self.episode.end_run(status, answer, error)
            if self._alone:
                self.episode.finish(status, error=error)

    def close(self, error: BaseException | None) -> None:
        """End the run as its code ended: by returning, or with `error`."""
        if error is None:
            return self.end()
        status, cause = ending_of(error)
        self.end(status, error=cause)


Within = Run | RecordedEpisode | None

#: The run whose code is executing.
current_run: ContextVar[Run | None] = ContextVar("tracegym_run", default=None)
#: Other ways to find that run, for a framework that is watched through callbacks and so cannot set it.
run_finders: set[Callable[[], Run | None]] = set()


def enclosing() -> Within:
    """The innermost unfinished run or episode around the caller."""
    around = [current_run.get(), open_episode.get(), *(find() for find in tuple(run_finders))]
    live = [each for each in around if isinstance(each, Run | RecordedEpisode) and not each.finished]
    return max(live, key=lambda each: each.opened, default=None)


def ending_of(error: BaseException) -> tuple[Status, str]:
    """Cancellation, Ctrl-C, an exit and a closed stream are not the agent's fault."""
    if isinstance(error, GeneratorExit):
        return "interrupted", "The stream was closed before its end."
    return "agent_error" if isinstance(error, Exception) else "interrupted", describe(error)


@contextmanager
def guarded(what: str) -> Iterator[None]:
    """Turns a fault in recording into a warning."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - nothing that goes wrong here may reach the agent
        warn(f"tracegym could not record {what}: {describe(error)}")
