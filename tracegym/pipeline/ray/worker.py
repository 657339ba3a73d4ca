"""The Ray actor: runs episodes with the same runner as in process."""

import asyncio
import os
import socket
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import tracegym
from tracegym.adapters.command.process import Command
from tracegym.core.episode import EventBuffer, Sink
from tracegym.core.errors import InputError, TracegymError, TracegymWarning, describe
from tracegym.core.specs import missing_sandbox
from tracegym.core.system import threads
from tracegym.core.trajectory import Step
from tracegym.pipeline.ray.head import launcher_variables
from tracegym.pipeline.ray.messages import Ended, Fault, Line, Message, Order, current_line
from tracegym.pipeline.ray.pickling import Parcel, loads
from tracegym.rollouts.agent_function import AgentFunction
from tracegym.rollouts.interception import importing_agent
from tracegym.rollouts.runner import THREADS_EACH, Runner
from tracegym.rollouts.usage import Usage

#: A worker answers at least this often, which tells a long episode from a frozen worker.
_SECONDS_BETWEEN_SIGNS = 10
#: Training and validation take turns.
_PARCELS_KEPT = 4


class EpisodeWorker:
    def __init__(self, home: str | None, version: str) -> None:
        if version != tracegym.__version__:
            raise InputError(f"{socket.gethostname()} has tracegym {tracegym.__version__}")
        for name in launcher_variables(os.environ):
            del os.environ[name]
        if home is not None:
            os.environ["HOME"] = home
        self._episodes: dict[str, tuple[Line, asyncio.Task[None]]] = {}
        self._opened: dict[str, tuple[Parcel, Any]] = {}
        self._opening, self._importer, self._concurrency = asyncio.Lock(), threads.Worker(), 0
        self._warnings: list[str] = []
        warnings.simplefilter("always", TracegymWarning)  # the driver's filters decide
        warnings.showwarning = partial(self._show_warning, warnings.showwarning)

    async def ready(self) -> None:
        """Returns once the actor has been made."""

    async def start(self, key: str, digest: str, parcel: list[Any], order: bytes) -> list[Message]:
        """As `fetch`. The parcel's reference is in a list, or Ray would copy it for every episode."""
        line = Line()
        self._episodes[key] = line, asyncio.create_task(self._episode(line, digest, parcel[0], order))
        return await self.fetch(key)

    async def fetch(self, key: str) -> list[Message]:
        return await self._episodes[key][0].fetch(_SECONDS_BETWEEN_SIGNS)

    async def answer(self, key: str, call: int, reply: Step | Fault) -> None:
        if key in self._episodes:
            self._episodes[key][0].answer(call, reply)

    async def interrupt(self, key: str) -> None:
        if key in self._episodes and not (task := self._episodes[key][1]).cancelling():
            task.cancel()

    async def forget(self, key: str) -> None:
        await self.interrupt(key)
        self._episodes.pop(key, None)

    async def _episode(self, line: Line, digest: str, parcel: Any, packed: bytes) -> None:
        current_line.set(line)
        ended, held, usage = Ended(), EventBuffer(), _Noted()
        try:
            benchmark, model, agent, rewards = await self._open(digest, parcel)
            order: Order = loads(packed)
            if order.concurrency > self._concurrency:
                self._concurrency = order.concurrency
                asyncio.get_running_loop().set_default_executor(
                    threads.Pool(THREADS_EACH * order.concurrency)
                )
            if isinstance(agent, AgentFunction):
                kept: dict[str, Any] = dict(agent.kept)
                agent = replace(
                    agent, kept={role: replace(kept[role], line=line) for role in kept}, usage=usage
                )
            sink = Sink(held, listeners=False)  # the driver tells the store and the plugins
            runner = Runner(
                benchmark, replace(model, line=line), agent, sink, order.limits, order.temperature
            )
            runner = replace(runner, rewards=rewards, tags=order.tags, allowed=order.allowed)
            await runner.run(order.task, order.seed)
        except TracegymError as error:
            ended.fault = Fault.of(error)
        except BaseException as error:  # noqa: BLE001 - handed to the driver
            ended.fault = Fault(TracegymError, f"An episode failed on a Ray worker: {describe(error)}")
        line.close()
        said, self._warnings = self._warnings, []
        seen = {"roles": set(usage.roles), "tools": set(usage.tools)}
        line.send(
            Ended([*held.events], ended.fault, said, blocked=[*usage.calls], stops=[*usage.stops], **seen)
        )

    async def _open(self, digest: str, reference: Any) -> Any:
        async with self._opening:
            if digest not in self._opened:
                parcel = await reference
                parcel.enter()
                self._opened[digest] = parcel, await self._importer.call(_checked, parcel)
            parcel, parts = self._opened[digest] = self._opened.pop(digest)
            for stale in list(self._opened)[:-_PARCELS_KEPT]:
                del self._opened[stale]
            parcel.enter()
            return parts

    def _show_warning(self, usual: Any, message: Any, category: type[Warning], *more: Any) -> None:
        if issubclass(category, TracegymWarning):
            self._warnings.append(str(message))
        else:
            usual(message, category, *more)


def _checked(parcel: Parcel) -> Any:
    with importing_agent():
        benchmark, _, agent, _ = parts = loads(parcel.content)
    try:
        if benchmark.sandbox is not None and (reason := missing_sandbox(benchmark.sandbox)):
            raise InputError(reason)
        if isinstance(command := getattr(agent, "function", None), Command):
            command.check_here()
    except InputError as error:
        raise InputError(f"On the Ray worker on {socket.gethostname()}: {error}") from error
    return parts


class _Noted(Usage):
    """Leaves the warning to the driver, which gives it once for all workers."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.stops: dict[str, None] = {}

    def blocked(self, tool: str) -> None:
        self.calls.append(tool)

    def stopped(self, message: str) -> None:
        self.stops[message] = None
