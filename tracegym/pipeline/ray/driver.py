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
from tracegym.core.protocols import BasicModel
from tracegym.core.trajectory import Step, Task, Trajectory
from tracegym.pipeline.ray.cluster import connect
from tracegym.pipeline.ray.messages import CallCancelled, EpisodeResult, EpisodeSpec, ModelCall, RemoteError
from tracegym.pipeline.ray.pickling import dumps, pack, parts_of
from tracegym.pipeline.ray.pool import SECONDS_TO_START, Pool, last_line
from tracegym.rollouts.agent_function import AgentFunction
from tracegym.rollouts.runner import Runner

#: For an interrupted episode to close its environment and hand in what it has.
_SECONDS_TO_STOP = 8
_ATTEMPTS = 3


@dataclass(frozen=True)
class _Upload:
    """A runner's payload in Ray's object store, and the models that stayed behind."""

    parts: tuple[Any, ...]
    pool: Pool
    digest: str
    payload: Any
    models: list[BasicModel]


class RayEpisodes:
    """A runner's `Executor`. It connects at the first episode, so ranks that run none never start Ray."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._upload: _Upload | None = None

    def prepare(self, runner: Runner, episodes: int) -> None:
        self._put(runner, episodes)

    async def run(self, runner: Runner, task: Task, seed: int) -> Trajectory:
        upload = self._upload
        if upload is None or not all(map(operator.is_, upload.parts, parts_of(runner))):
            upload = self._put(runner, runner.concurrency)
        spec = EpisodeSpec(
            task,
            seed,
            runner.limits,
            runner.temperature,
            dict(runner.tags),
            runner.concurrency,
            runner.allowed,
        )
        packed = dumps(f"The task {task.id}", spec, models := [*upload.models])
        for left in reversed(range(_ATTEMPTS)):
            # The last one is alone, so that an episode which kills its worker takes no other with it.
            async with upload.pool.shared() if left else upload.pool.alone() as worker:
                attempt = _Attempt(worker, models, runner.limits.timeout + SECONDS_TO_START)
                try:
                    await attempt.run(upload.digest, upload.payload, packed)
                except _WorkerLost as lost:
                    upload.pool.lose(worker)
                    warn(
                        f"A Ray worker was lost. Its episodes are run again, up to {_ATTEMPTS} times in all."
                    )
                    cause = lost
                finally:
                    if attempt.result is not None:
                        _record(runner, attempt.result)
            if (result := attempt.result) is not None:
                if result.error is not None:
                    raise result.error.exception()
                return [each.trajectory for each in result.events if isinstance(each, EpisodeEnded)][-1]
        episode = Episode(runner.sink, task, origin=runner.model.origin, tags=runner.tags)
        return episode.finish("infra_error", error=f"Its Ray worker was lost {_ATTEMPTS} times. {cause}.")

    def _put(self, runner: Runner, episodes: int) -> _Upload:
        payload, models = pack(runner)
        pool = connect(self._address)
        pool.fill(min(episodes, runner.concurrency))
        self._upload = upload = _Upload(parts_of(runner), pool, payload.digest, ray.put(payload), models)
        return upload


def _record(runner: Runner, result: EpisodeResult) -> None:
    for event in result.events:
        runner.sink.receive(event)
    for message in result.warnings:
        warn(message)
    if isinstance(agent := runner.adapter, AgentFunction):
        agent.usage.roles |= result.roles
        agent.usage.tools |= result.tools
        for tool in result.blocked:
            agent.usage.blocked(tool)
        for message in result.stops:
            agent.usage.stopped(message)


class _WorkerLost(Exception):
    """The worker died, cannot be reached, or has stopped answering."""


class _Attempt:
    """One try at an episode on a worker, whose model calls it answers.

    A worker that gives no sign of life for `patience` seconds is lost.
    """

    def __init__(self, worker: Any, models: Sequence[BasicModel], patience: float) -> None:
        #: Also set when the attempt was cancelled, if the worker answered in time.
        self.result: EpisodeResult | None = None
        self._worker, self._models, self._patience = worker, models, patience
        self._key = uuid.uuid4().hex
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def run(self, digest: str, payload: Any, spec: bytes) -> None:
        self._next = self._worker.start.remote(self._key, digest, [payload], spec)
        try:
            await self._listen(answering=True)
        except asyncio.CancelledError:
            self._worker.interrupt.remote(self._key)
            with suppress(TimeoutError, _WorkerLost):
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
                raise _WorkerLost(f"It gave no sign of life for {self._patience:g} s") from None
            except ray.exceptions.RayError as error:
                raise _WorkerLost(last_line(error)) from error
            for message in messages:
                if isinstance(message, EpisodeResult):
                    self.result = message
                    return
                if isinstance(message, CallCancelled):
                    if call := self._calls.pop(message.call, None):
                        call.cancel()
                elif answering:
                    self._calls[message.call] = asyncio.create_task(self._answer(message))
            self._next = self._worker.fetch.remote(self._key)

    async def _answer(self, message: ModelCall) -> None:
        reply: Step | RemoteError
        try:
            reply = await self._models[message.model].complete(message.request)
        except Exception as error:  # noqa: BLE001 - the backend's code; the episode's session judges it
            reply = RemoteError.of(error)
        self._worker.answer.remote(self._key, message.call, reply)
