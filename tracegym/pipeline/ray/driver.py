"""Sends a runner's episodes to Ray's workers, retries those of a lost one, and records each once."""

import asyncio
import operator
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from tracegym.core.episode import Episode, EpisodeEnded
from tracegym.core.errors import warn
from tracegym.core.protocols import Model
from tracegym.core.trajectory import Step, Task, Trajectory
from tracegym.pipeline.ray.joining import join
from tracegym.pipeline.ray.messages import Asked, Ended, Fault, Order, Withdrawn
from tracegym.pipeline.ray.pickling import dumps, pack, parts_of
from tracegym.pipeline.ray.pool import SECONDS_TO_START, Pool, last_line
from tracegym.rollouts.agent_function import AgentFunction
from tracegym.rollouts.runner import Runner

#: For an interrupted episode to close its environment and hand in what it has.
_SECONDS_TO_STOP = 8
ATTEMPTS = 3


class WorkerLost(Exception):
    """The worker died, cannot be reached, or has stopped answering."""


class Attempt:
    """A worker that gives no sign of life for `patience` seconds is lost."""

    def __init__(self, worker: Any, models: Sequence[Model], patience: float) -> None:
        #: Also set when the attempt was cancelled, if the worker answered in time.
        self.ended: Ended | None = None
        self._worker, self._models, self._patience = worker, models, patience
        self._key = uuid.uuid4().hex
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def run(self, digest: str, parcel: Any, order: bytes) -> None:
        self._next = self._worker.start.remote(self._key, digest, [parcel], order)
        try:
            await self._listen(answering=True)
        except asyncio.CancelledError:
            self._worker.interrupt.remote(self._key)
            with suppress(TimeoutError, WorkerLost):
                async with asyncio.timeout(_SECONDS_TO_STOP):
                    await self._listen(answering=False)
            raise
        finally:
            for call in self._calls.values():
                call.cancel()
            self._worker.forget.remote(self._key)

    async def _listen(self, answering: bool) -> None:
        while True:
            try:
                async with asyncio.timeout(self._patience):
                    messages = await self._next
            except TimeoutError:
                raise WorkerLost(f"It gave no sign of life for {self._patience:g} s") from None
            except ray.exceptions.RayError as error:
                raise WorkerLost(last_line(error)) from error
            for message in messages:
                if isinstance(message, Ended):
                    self.ended = message
                    return
                if isinstance(message, Withdrawn):
                    if call := self._calls.pop(message.call, None):
                        call.cancel()
                elif answering:
                    self._calls[message.call] = asyncio.create_task(self._answer(message))
            self._next = self._worker.fetch.remote(self._key)

    async def _answer(self, asked: Asked) -> None:
        reply: Step | Fault
        try:
            reply = await self._models[asked.model].complete(asked.request)
        except Exception as error:  # noqa: BLE001 - the backend's code; the episode's session judges it
            reply = Fault.of(error)
        self._worker.answer.remote(self._key, asked.call, reply)


@dataclass(frozen=True)
class _Sent:
    parts: tuple[Any, ...]
    pool: Pool
    digest: str
    parcel: Any
    models: list[Model]


class RayEpisodes:
    """Ray is joined at the first episode, so a trainer's ranks that run none never start it."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._sent: _Sent | None = None

    def prepare(self, runner: Runner, episodes: int) -> None:
        self._send(runner, episodes)

    async def run(self, runner: Runner, task: Task, seed: int) -> Trajectory:
        sent = self._sent
        if sent is None or not all(map(operator.is_, sent.parts, parts_of(runner))):
            sent = self._send(runner, runner.concurrency)
        order = Order(
            task,
            seed,
            runner.limits,
            runner.temperature,
            dict(runner.tags),
            runner.concurrency,
            runner.allowed,
        )
        packed = dumps(f"The task {task.id}", order, models := [*sent.models])
        for left in reversed(range(ATTEMPTS)):
            # The last one is alone, so that an episode which kills its worker takes no other with it.
            async with sent.pool.shared() if left else sent.pool.alone() as worker:
                attempt = Attempt(worker, models, runner.limits.timeout + SECONDS_TO_START)
                try:
                    await attempt.run(sent.digest, sent.parcel, packed)
                except WorkerLost as lost:
                    sent.pool.lose(worker)
                    warn(f"A Ray worker was lost. Its episodes are run again, up to {ATTEMPTS} times in all.")
                    cause = lost
                finally:
                    if attempt.ended is not None:
                        _record(runner, attempt.ended)
            if attempt.ended is not None:
                if attempt.ended.fault is not None:
                    raise attempt.ended.fault.error()
                return [each for each in attempt.ended.events if isinstance(each, EpisodeEnded)][
                    -1
                ].trajectory
        episode = Episode(
            runner.sink, task, origin=getattr(runner.model, "origin", "recorded"), tags=runner.tags
        )
        return episode.finish("infra_error", error=f"Its Ray worker was lost {ATTEMPTS} times. {cause}.")

    def _send(self, runner: Runner, episodes: int) -> _Sent:
        parcel, models = pack(runner)
        pool = join(self._address)
        pool.fill(min(episodes, runner.concurrency))
        self._sent = sent = _Sent(parts_of(runner), pool, parcel.digest, ray.put(parcel), models)
        return sent


def _record(runner: Runner, ended: Ended) -> None:
    for event in ended.events:
        runner.sink.receive(event)
    for message in ended.warnings:
        warn(message)
    if isinstance(agent := runner.adapter, AgentFunction):
        agent.usage.roles |= ended.roles
        agent.usage.tools |= ended.tools
        for tool in ended.blocked:
            agent.usage.blocked(tool)
        for message in ended.stops:
            agent.usage.stopped(message)
