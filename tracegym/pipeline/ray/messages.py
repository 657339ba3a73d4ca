"""What the driver and a worker tell each other, and a worker's way back to the driver's models."""

import asyncio
import itertools
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from tracegym.core.episode import Event
from tracegym.core.errors import InfraError, InputError, LimitError, TracegymError
from tracegym.core.protocols import Model
from tracegym.core.trajectory import Origin, Request, Step, Task
from tracegym.rollouts.fence import Allowed
from tracegym.rollouts.session import OVER, Limits


@dataclass(frozen=True)
class EpisodeSpec:
    """What differs between the episodes that share a payload."""

    task: Task
    seed: int
    limits: Limits
    temperature: float | None
    tags: Mapping[str, str]
    concurrency: int
    allowed: Allowed


@dataclass(frozen=True)
class RemoteError:
    """An exception as text, since the other side may lack its class or the library that has it."""

    kind: type[TracegymError] | str
    text: str

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
        ours = (
            kind for kind in (InputError, InfraError, LimitError, TracegymError) if isinstance(error, kind)
        )
        return cls(next(ours, None) or type(error).__name__, str(error))

    def exception(self) -> Exception:
        kind = type(self.kind, (Exception,), {}) if isinstance(self.kind, str) else self.kind
        error: Exception = kind(self.text)
        return error


@dataclass(frozen=True)
class ModelCall:
    """A call to the driver's model that has this index in the payload."""

    call: int
    model: int
    request: Request


@dataclass(frozen=True)
class CallCancelled:
    """Nobody waits for this call's answer any more."""

    call: int


@dataclass(frozen=True)
class EpisodeResult:
    """Events wait for the end, so that a lost worker leaves no part of an episode in the store."""

    events: list[Event]
    #: What stops the whole run.
    error: RemoteError | None
    warnings: list[str]
    #: For the review of an agent function: what its `AgentUsage` was told.
    roles: set[str]
    tools: set[str]
    blocked: list[str]
    stops: list[str]


Message = ModelCall | CallCancelled | EpisodeResult


class Channel:
    """One episode's messages, which the driver fetches. Any thread's event loop may `ask`."""

    def __init__(self) -> None:
        self._loop, self._outbox = asyncio.get_running_loop(), asyncio.Queue[Message]()
        self._calls, self._waiting = itertools.count(), dict[int, Future[Step | RemoteError]]()
        self._closed = False

    def send(self, message: Message) -> None:
        self._loop.call_soon_threadsafe(self._outbox.put_nowait, message)

    async def fetch(self, seconds: float) -> list[Message]:
        """Empty if nothing was sent in that time."""
        messages = []
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                messages.append(await self._outbox.get())
        return messages + [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]

    async def ask(self, model: int, request: Request) -> Step:
        call = next(self._calls)
        self._waiting[call] = future = Future[Step | RemoteError]()
        try:
            if self._closed:
                raise LimitError(OVER)
            self.send(ModelCall(call, model, request))
            reply = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.send(CallCancelled(call))
            raise
        finally:
            del self._waiting[call]
        if isinstance(reply, RemoteError):
            raise reply.exception()
        return reply

    def answer(self, call: int, reply: Step | RemoteError) -> None:
        with suppress(KeyError, InvalidStateError):  # it was withdrawn
            self._waiting[call].set_result(reply)

    def close(self) -> None:
        """Frees the threads of an agent that was cut short."""
        self._closed = True
        for call in list(self._waiting):
            self.answer(call, RemoteError(LimitError, OVER))


current_channel: ContextVar[Channel | None] = ContextVar("tracegym_line", default=None)


@dataclass(frozen=True)
class DriverModel(Model):
    """Stands for a model of the driver's on a worker."""

    index: int
    name: str
    origin: Origin
    in_process: bool
    answers_alone: bool
    #: Left out, as in a reward's model, it is that of the episode in which the call is made.
    channel: Channel | None = field(default=None, compare=False)

    async def complete(self, request: Request) -> Step:
        if (channel := self.channel or current_channel.get()) is None:
            raise InfraError(
                f"The model {self.name} was called from a thread that knows no episode. "
                "On a Ray worker, start the thread with contextvars.copy_context().run."
            )
        return await channel.ask(self.index, request)
