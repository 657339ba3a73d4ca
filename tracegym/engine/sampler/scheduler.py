"""The thread that batches concurrent requests."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import InvalidStateError
from contextlib import contextmanager, suppress
from typing import Protocol

import torch

from tracegym.core.errors import InfraError, describe
from tracegym.engine.resources import Cores, release_resources
from tracegym.engine.sampler.generation import Generation

#: The thread ends after this many idle seconds.
_IDLE_SECONDS = 2
#: How long the sampler stands aside for each agent that it has just answered, at most.
_AGENT_SECONDS = 0.03
_GLANCE_SECONDS = 0.003


class Decoder(Protocol):
    def advance(self, waiting: list[Generation]) -> int:
        """Make progress on at least one reply. Returns how many tokens were computed."""


class Scheduler:
    """Requests join and leave between forward passes. With its own thread it serves any event loop."""

    def __init__(self, make_decoder: Callable[[], Decoder], *, on_cpu: bool = False) -> None:
        self.policy_version = self.tokens_computed = 0
        self._make_decoder, self._on_cpu = make_decoder, on_cpu
        self.cores = Cores(in_use=on_cpu)
        self._decoder: Decoder | None = None
        self._clock = _Clock()
        self._queue = _Queue(self._advance, self._clock)
        #: How many requests a pass may take, and whether one has failed by itself since that was set.
        self._limit: int | None = None
        self._blamed = False
        self._weights = threading.RLock()

    @property
    def busy_seconds(self) -> float:
        return self._queue.busy_seconds

    def submit(self, generation: Generation) -> None:
        self._queue.add(generation)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep sampling off the device, and keep its cache."""
        with self._weights, self._clock.stopped():
            yield

    def held_seconds(self) -> float:
        return self._clock.stopped_seconds()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold sampling while the weights change. Nothing computed from the old weights survives."""
        with self.held():
            self._decoder = None
            self.policy_version += 1
            release_resources()
            yield
            release_resources()

    def wait_until_idle(self, seconds: float) -> None:
        """Until every request is answered, and the agents have had their turn."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            _let_agents_run(_AGENT_SECONDS)
            if not self._queue.active():
                return
            time.sleep(_AGENT_SECONDS)

    def _advance(self) -> float:
        """One pass. Returns for how long the agents that it has answered may need the cores.

        After a failed pass the batch is halved, so that a request that cannot be served fails alone.
        """
        failure = None
        with self._weights:  # requests may come and go during the wait for them
            if not (batch := self._queue.active()[: self._limit]):
                self._limit, self._blamed = None, False
                return 0
            for generation in batch:
                if not generation.completion:
                    generation.policy_version = self.policy_version
            try:
                self._decoder = self._decoder or self._make_decoder()
                with torch.inference_mode(), self.cores.shared():
                    self.tokens_computed += self._decoder.advance(batch)
            except Exception as error:  # noqa: BLE001 - the model's code; out of memory, for one
                self._decoder, failure = None, InfraError(f"Sampling failed: {describe(error)}")
                failure.__cause__ = error
        if failure and len(batch) > 1:
            self._limit, failure = len(batch) // 2, None
        elif failure:
            self._blamed = True
        elif self._blamed:
            self._limit, self._blamed = None, False
        for generation in batch:
            with suppress(InvalidStateError):  # the caller has given up
                if generation.finish_reason:
                    generation.done.set_result(None)
                elif failure:
                    generation.done.set_exception(failure)
            if generation.on_pass:
                generation.on_pass()
        if not self._queue.active():
            self._limit, self._blamed = None, False
        return _AGENT_SECONDS * sum(not generation.active for generation in batch) if self._on_cpu else 0


class _Clock:
    """Stands still while sampling is held."""

    def __init__(self) -> None:
        #: The seconds of all stops that have ended, and when the present one began.
        self._stops: tuple[float, float | None] = 0.0, None

    def now(self) -> float:
        return time.monotonic() - self.stopped_seconds()

    def stopped_seconds(self) -> float:
        total, since = self._stops
        return total + (time.monotonic() - since if since else 0)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        total, since = self._stops
        self._stops = total, since or time.monotonic()
        try:
            yield
        finally:
            if since is None:
                self._stops = self.stopped_seconds(), None


class _Queue:
    """The requests, and the thread that calls `advance` for as long as one of them is unanswered.

    An idle thread keeps no model alive, or a pipeline would load its next one beside the last one's cache.
    """

    def __init__(self, advance: Callable[[], float], clock: _Clock) -> None:
        self._advance, self._clock = weakref.WeakMethod(advance), clock
        #: Of its passes, and of standing aside for the agents.
        self.busy_seconds = 0.0
        self._waiting: list[Generation] = []
        self._arrival = threading.Condition()
        self._running = False

    def add(self, generation: Generation) -> None:
        with self._arrival:
            self._waiting.append(generation)
            self._arrival.notify()
            if not self._running:
                self._running = True
                release_resources()
                threading.Thread(target=self._serve, name="tracegym-sampler").start()

    def active(self) -> list[Generation]:
        with self._arrival:
            self._waiting = [generation for generation in self._waiting if generation.active]
            return list(self._waiting)

    def _serve(self) -> None:
        while self._has_work() and (advance := self._advance()):
            with self._busy():
                pause = advance()
            del advance
            with self._busy():
                _let_agents_run(pause)

    @contextmanager
    def _busy(self) -> Iterator[None]:
        started = self._clock.now()
        yield
        self.busy_seconds += self._clock.now() - started

    def _has_work(self) -> bool:
        # Not a daemon, since torch aborts if Python exits during a pass; so it must not idle at exit.
        with self._arrival:
            for _ in range(_IDLE_SECONDS * 10):
                if self.active() or not threading.main_thread().is_alive():
                    break
                self._arrival.wait(0.1)
            self._running = bool(self.active())
            return self._running


def _let_agents_run(seconds: float) -> None:
    """Wait while the process is busy. An agent that waits for a slow tool is not, and holds nobody up.

    A pass needs every core at each of its operations, so beside a busy agent both take twice as long.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - before < _GLANCE_SECONDS / 4:
            return
