"""The Ray actor: runs episodes with the same runner as in process."""

import asyncio
import os
import socket
import warnings
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

from tracegym.adapters.command.process import Command
from tracegym.core.episode import EventBuffer, Sink
from tracegym.core.errors import InputError, TracegymError, TracegymWarning, describe
from tracegym.core.specs import missing_sandbox
from tracegym.core.system import threads
from tracegym.core.trajectory import Step
from tracegym.pipeline.ray.head import launcher_variables
from tracegym.pipeline.ray.messages import (
    Channel,
    EpisodeResult,
    EpisodeSpec,
    Message,
    RemoteError,
    current_channel,
)
from tracegym.pipeline.ray.pickling import Payload, loads
from tracegym.rollouts.agent_function import AgentFunction
from tracegym.rollouts.interception import importing_agent
from tracegym.rollouts.runner import Runner, widen_thread_pool
from tracegym.rollouts.usage import AgentUsage

#: A worker answers at least this often, which tells a long episode from a frozen worker.
_SECONDS_BETWEEN_SIGNS = 10
#: Training and validation take turns.
_PAYLOADS_KEPT = 4


class EpisodeWorker:
    def __init__(self, home: str | None, version: str) -> None:
        if version != (installed := metadata.version("tracegym")):
            raise InputError(f"{socket.gethostname()} has tracegym {installed}")
        for name in launcher_variables(os.environ):
            del os.environ[name]
        if home is not None:
            os.environ["HOME"] = home
        self._episodes: dict[str, tuple[Channel, asyncio.Task[None]]] = {}
        self._opened: dict[str, tuple[Payload, Any]] = {}
        self._opening, self._importer, self._concurrency = asyncio.Lock(), threads.Worker(), 0
        self._warnings: list[str] = []
        warnings.simplefilter("always", TracegymWarning)  # the driver's filters decide
        warnings.showwarning = partial(self._show_warning, warnings.showwarning)

    async def ready(self) -> None:
        """Returns once the actor has been made."""

    async def start(self, key: str, digest: str, payload: list[Any], spec: bytes) -> list[Message]:
        """As `fetch`. The payload's reference is in a list, or Ray would copy it for every episode."""
        channel = Channel()
        self._episodes[key] = channel, asyncio.create_task(self._episode(channel, digest, payload[0], spec))
        return await self.fetch(key)

    async def fetch(self, key: str) -> list[Message]:
        return await self._episodes[key][0].fetch(_SECONDS_BETWEEN_SIGNS)

    async def answer(self, key: str, call: int, reply: Step | RemoteError) -> None:
        if key in self._episodes:
            self._episodes[key][0].answer(call, reply)

    async def interrupt(self, key: str) -> None:
        if key in self._episodes and not (task := self._episodes[key][1]).cancelling():
            task.cancel()

    async def forget(self, key: str) -> None:
        await self.interrupt(key)
        self._episodes.pop(key, None)

    async def _episode(self, channel: Channel, digest: str, payload: Any, packed: bytes) -> None:
        current_channel.set(channel)
        held, usage, fault = EventBuffer(), _UsageLog(), None
        try:
            parts = await self._open(digest, payload)
            spec: EpisodeSpec = loads(packed)
            if spec.concurrency > self._concurrency:
                self._concurrency = spec.concurrency
                widen_thread_pool(spec.concurrency)
            await _runner(parts, spec, channel, held, usage).run(spec.task, spec.seed)
        except TracegymError as error:
            fault = RemoteError.of(error)
        except BaseException as error:  # noqa: BLE001 - handed to the driver
            fault = RemoteError(TracegymError, f"An episode failed on a Ray worker: {describe(error)}")
        channel.close()
        said, self._warnings = self._warnings, []
        # Copies, since the threads of an agent that was cut short may still add to them.
        used = {*usage.roles}, {*usage.tools}, [*usage.calls], [*usage.stops]
        channel.send(EpisodeResult([*held.events], fault, said, *used))

    async def _open(self, digest: str, reference: Any) -> Any:
        async with self._opening:
            if digest not in self._opened:
                payload = await reference
                payload.enter()
                self._opened[digest] = payload, await self._importer.call(_load, payload)
            payload, parts = self._opened[digest] = self._opened.pop(digest)
            for stale in list(self._opened)[:-_PAYLOADS_KEPT]:
                del self._opened[stale]
            payload.enter()
            return parts

    def _show_warning(self, usual: Any, message: Any, category: type[Warning], *more: Any) -> None:
        if issubclass(category, TracegymWarning):
            self._warnings.append(str(message))
        else:
            usual(message, category, *more)


def _runner(parts: Any, spec: EpisodeSpec, channel: Channel, held: EventBuffer, usage: AgentUsage) -> Runner:
    """For one episode. Its models are bound to the channel, so that any thread may call them."""
    benchmark, model, agent, rewards = parts
    if isinstance(agent, AgentFunction):
        kept: dict[str, Any] = dict(agent.kept)
        agent = replace(
            agent, kept={role: replace(kept[role], channel=channel) for role in kept}, usage=usage
        )
    return Runner(
        benchmark,
        replace(model, channel=channel),
        agent,
        Sink(held, listeners=False),  # the driver tells the store and the plugins
        spec.limits,
        spec.temperature,
        rewards,
        tags=spec.tags,
        allowed=spec.allowed,
    )


def _load(payload: Payload) -> Any:
    with importing_agent():
        benchmark, _, agent, _ = parts = loads(payload.content)
    try:
        if benchmark.sandbox is not None and (reason := missing_sandbox(benchmark.sandbox)):
            raise InputError(reason)
        if isinstance(command := getattr(agent, "function", None), Command):
            command.check_here()
    except InputError as error:
        raise InputError(f"On the Ray worker on {socket.gethostname()}: {error}") from error
    return parts


class _UsageLog(AgentUsage):
    """Leaves the warning to the driver, which gives it once for all workers."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.stops: dict[str, None] = {}

    def blocked(self, tool: str) -> None:
        self.calls.append(tool)

    def stopped(self, message: str) -> None:
        self.stops[message] = None
