"""The model and tools as an agent sees them during one benchmark episode."""

import itertools
import json
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, Self

from pydantic import Field, field_serializer, field_validator

from tracegym.core.benchmark import Benchmark, Environment, Transition
from tracegym.core.episode import Episode
from tracegym.core.errors import InfraError, LimitError, TracegymError, describe, warn
from tracegym.core.hashing import derive_seed
from tracegym.core.message import Message, ToolCall, parsed
from tracegym.core.noun import Settings
from tracegym.core.protocols import BasicModel, Model, Tool, as_model
from tracegym.core.settings import TemplateVariables
from tracegym.core.system.threads import Worker
from tracegym.core.trajectory import (
    MALFORMED,
    REASONING_EFFORTS,
    Request,
    Sampling,
    Step,
    Task,
    ToolResult,
    finish_of,
    spoilt_by,
)
from tracegym.core.wire import with_call_ids
from tracegym.rollouts.dialogue import Dialogue
from tracegym.rollouts.fence import behind
from tracegym.rollouts.tools import BadArguments, FunctionTool

OVER = "The episode is over."
#: An agent that tries again without a pause would fill the store.
_MOST_BLOCKED = 1000


class _LeftOut(int):
    """A default that can still be told from the same number as given, after it is passed on as an option."""


class Limits(Settings):
    """What an episode is held to. One that passes a limit is `truncated`, and scores 0."""

    max_turns: int = Field(
        default=Benchmark.max_turns, ge=1, description="Model calls in an episode, of all roles."
    )
    max_tokens: int = Field(
        default=_LeftOut(512),
        ge=1,
        description="Tokens in one reply. Left out, a hosted reasoning model gets 25,000.",
    )
    timeout: float = Field(default=900, gt=0, description="Seconds for an episode.")
    reasoning_effort: str | None = Field(
        default=None,
        pattern=f"^({'|'.join(REASONING_EFFORTS)})$",
        description=f"How hard a hosted model reasons: {', '.join(REASONING_EFFORTS)}.",
    )
    chat_template_kwargs: TemplateVariables = Field(
        default=None, description='For the chat template. {"enable_thinking": false} switches thinking off.'
    )

    @field_validator("max_tokens", mode="wrap")
    @classmethod
    def _still_left_out(cls, given: Any, check: Callable[[Any], int]) -> int:
        return given if isinstance(given, _LeftOut) else check(given)

    @field_serializer("max_tokens")
    def _plain(self, tokens: int) -> int:
        return int(tokens)

    def for_model(self, model: BasicModel) -> Self:
        """With room for its reasoning, in place of the usual limit on a reply."""
        room = as_model(model).reasoning_room if self.reasoning_effort != "none" else 0
        if not isinstance(self.max_tokens, _LeftOut) or room <= self.max_tokens:
            return self
        return self.model_copy(update={"max_tokens": room})


class Session(Model):
    """The model that records each call and enforces the limits.

    Frameworks catch, wrap or retry errors each in their own way, so the cause that ends an episode
    also goes round them, through `stopped`.
    """

    def __init__(
        self,
        model: BasicModel,
        episode: Episode,
        task: Task,
        limits: Limits,
        temperature: float | None,
        seed: int,
        *,
        recorded: bool = False,
    ) -> None:
        """`recorded` says that the requests are recorded ones, which were written for another model."""
        self._recorded = recorded
        self.name, self.episode, self.task = model.name, episode, task
        self.stopped: Future[TracegymError] = Future()
        self.calls = PendingCalls()
        self.dialogue = Dialogue(task)
        #: The name under which the model is offered a tool, where an MCP client has changed it.
        self.aliases: dict[str, str] = {}
        self._model, self._limits, self._seed = model, limits.for_model(model), seed
        self._sampling = Sampling(temperature=temperature, max_tokens=self._limits.max_tokens)
        self._lock = threading.Lock()
        self._turns: Counter[str] = Counter()
        #: When each call that is not the policy's own work began, and its model.
        self._waiting: list[tuple[float, str]] = []
        #: The start, end and model of each wait for a server to take a call: rate limits and retries.
        self._queued: list[tuple[float, float, str]] = []
        #: The benchmark's code that has been called and has not returned.
        self._running: list[str] = []
        self._blocked = itertools.count()

    def enter(self, environment: Environment, worker: Worker) -> list[Tool]:
        """Begin the dialogue with the environment, and give its tools."""
        if not isinstance(first := environment.observation, str | None):
            raise InfraError(f"The first observation of task {self.task.id} is {first!r:.200}. Give a text.")
        step = environment.step and partial(self._step, partial(worker.call, environment.step))
        self.dialogue = Dialogue(self.task, first, step)
        return [self.bind(FunctionTool(tool, worker)) for tool in environment.tools]

    def stop(self, cause: TracegymError) -> TracegymError:
        """End the episode. The first cause stands."""
        with suppress(InvalidStateError):
            self.stopped.set_result(cause)
        return self.stopped.result()

    def check(self) -> None:
        if self.stopped.done():
            raise self.stopped.result()

    def time_out(self) -> None:
        """End the episode at its time limit. A server or kept model is blamed if it took most of it."""
        limit = f"the time limit of {self._limits.timeout:g} s"
        since, model = min(self._waiting[:], default=(time.monotonic(), ""))
        if time.monotonic() - since > self._limits.timeout / 2:
            self.stop(InfraError(f"The model {model} did not answer within {limit}."))
        elif _covered(queued := sorted(self._queued)) > self._limits.timeout / 2:
            names = " and ".join(dict.fromkeys(name for *_, name in queued))
            self.stop(InfraError(f"Rate limits and retries of {names} took most of {limit}."))
        elif running := self._running[:1]:
            self.stop(LimitError(f"{running[0]} did not return within {limit}."))
        else:
            self.stop(LimitError(f"The episode passed {limit}."))

    async def complete(self, request: Request, kept: Model | None = None) -> Step:
        """`kept` answers instead of the policy: with the agent's own sampling, and no tokens to train on."""
        with behind(None):
            return await self._complete(request, kept)

    async def _complete(self, request: Request, kept: Model | None) -> Step:
        with self._lock:
            self._turns[request.agent] += 1
            turn, total = self._turns[request.agent], self._turns.total()
        if total > self._limits.max_turns:
            self.stop(LimitError(f"No answer after {self._limits.max_turns} turns."))
        self.check()
        # Counted by role, so that roles which run at once do not trade random streams.
        stream = derive_seed(self._seed, *filter(None, [request.agent]), turn)
        ours = {"sampling": request.sampling if kept else self._sampling_for(request), "task": self.task}
        # Nothing is streamed, since a reply may end the episode before the agent sees it.
        step = await self._ask(
            request.model_copy(update=ours | {"random_stream": stream, "on_delta": None}), kept
        )
        self.check()
        step = step.model_copy(
            update={"agent": request.agent or step.agent} | ({"tokens": None} if kept else {})
        )
        self.episode.add_step(step)
        if fault := self._fault_in(step, kept):
            raise self.stop(fault)
        step = with_call_ids(step)
        self.calls.add(step.output.tool_calls, request.agent)
        return step

    def _sampling_for(self, request: Request) -> Sampling:
        """Whether to think is the agent's choice unless the run makes it, since it changes the prompt."""
        ours, own = self._limits, request.sampling
        if self._recorded and as_model(self._model).relays:  # a provider may refuse another's settings
            own = Sampling(chat_template_kwargs=own.chat_template_kwargs)
        variables = (own.chat_template_kwargs or {}) | (ours.chat_template_kwargs or {})
        effort = ours.reasoning_effort or own.reasoning_effort
        stop = own.stop if self._recorded else []
        return self._sampling.model_copy(
            update={"reasoning_effort": effort, "chat_template_kwargs": variables or None, "stop": stop}
        )

    def _fault_in(self, step: Step, kept: Model | None) -> TracegymError | None:
        """A reply that a provider stopped says nothing of what the policy can do."""
        finish, name = finish_of(step.finish_reason), (kept or self._model).name
        if step.finish_reason in MALFORMED and not kept:
            return LimitError(
                f"{name} wrote a reply that its provider could not read ({step.finish_reason})."
            )
        if finish in ("content_filter", "error"):
            return InfraError(f"A reply of {name} {spoilt_by(finish)} ({step.finish_reason}).")
        if finish == "length" and not kept:
            return LimitError(f"A reply was cut off (the limit is {self._limits.max_tokens} tokens).")
        return None

    async def _ask(self, request: Request, kept: Model | None) -> Step:
        model = as_model(kept or self._model)
        wait = time.monotonic(), model.name
        if blamed := bool(kept) or not model.in_process:
            self._waiting.append(wait)
        try:
            step = await model.complete(request)
        except Exception as error:  # the backend's code
            if isinstance(error, TracegymError) and not kept:
                raise self.stop(error) from None
            role = f", kept for the role {request.agent}," if kept else ""
            raise self.stop(InfraError(f"The model {model.name}{role} failed: {describe(error)}")) from error
        finally:
            if blamed:
                self._waiting.remove(wait)
        if step.seconds is not None and not model.in_process:
            self._queued.append((wait[0], time.monotonic() - step.seconds, model.name))
        return step

    def bind(self, tool: FunctionTool, *, fenced: bool = False) -> Tool:
        """The tool, with its results recorded and its faults worded alike for every framework.

        Unless it is `fenced`, it may reach servers and start programs.
        """

        async def call(arguments: Mapping[str, Any]) -> str:
            self.check()
            asked = self.calls.claim(self.aliases.get(tool.name, tool.name), arguments)
            started = time.monotonic()
            self._running.append(name := f"The tool {tool.name}")
            try:
                with nullcontext() if fenced else behind(None):
                    result, failed = await tool(arguments), False
            except InfraError as error:
                raise self.stop(error) from None
            except Exception as error:  # noqa: BLE001 - the benchmark's code, on the model's arguments
                cause = error if isinstance(error, BadArguments) else describe(error)
                result, failed = f"Error: {cause}", True
            finally:
                self._running.remove(name)
            made = self._take(name, Transition(result) if isinstance(result, str) else result)
            self.answer(asked, content=made.observation, is_error=failed, seconds=time.monotonic() - started)
            if made.done:
                raise self.stop(Done(OVER))
            return made.observation

        return Tool(tool.name, tool.description, tool.parameters, call)

    async def _step(self, step: Callable[[str], Any], action: str) -> Transition:
        self.check()
        # An agent's own code may act with no model call.
        if len(self.dialogue.messages) // 2 >= self._limits.max_turns:
            raise self.stop(LimitError(f"No answer after {self._limits.max_turns} turns."))
        self._running.append(name := "The environment")
        try:
            with behind(None):
                made = await step(action)
        except InfraError as error:
            raise self.stop(error) from None
        except Exception as error:  # the benchmark's code
            raise self._fail(f"{name} failed, which counts as unsolved: {describe(error)}") from error
        finally:
            self._running.remove(name)
        return self._take(name, made)

    def _fail(self, fault: str) -> TracegymError:
        """An odd action can cause it, so leaving the episode out would flatter the model."""
        warn(fault)
        return self.stop(LimitError(fault))

    def _take(self, source: str, made: object) -> Transition:
        """Check what the benchmark's code gave, and note its reward."""
        self.check()
        if not (isinstance(made, Transition) and isinstance(made.observation, str) and _finite(made.reward)):
            raise self._fail(
                f"{source} returned {made!r:.200}, which counts as unsolved. "
                "Return a tracegym.Transition with a text and a finite reward."
            )
        if made.reward:
            with behind(None):
                self.episode.add_reward(float(made.reward))
        return made

    def answer(self, asked: "PendingCall", **fields: Any) -> ToolResult:
        """Record a call's result. `fields` are those of a ToolResult."""
        self.check()
        call = asked.call
        result = ToolResult(
            call_id=call.id, name=call.name, arguments=call.arguments, agent=asked.role, **fields
        )
        with behind(None):
            self.episode.add_tool_result(result)
        return result

    def count_blocked(self, name: str, message: str) -> None:
        """Record an attempt of the agent's own code, which no model asked for."""
        if not self.stopped.done() and next(self._blocked) < _MOST_BLOCKED:
            result = ToolResult(name=name, content=message, is_error=True, source="blocked")
            self.episode.add_tool_result(result)


class Done(LimitError):
    """A tool has ended the episode. The agent is stopped as at a limit, but the episode is judged."""


@dataclass(frozen=True, eq=False)
class PendingCall:
    """A tool call of the model's, and the role that made it."""

    call: ToolCall
    role: str = ""


class PendingCalls:
    """The tool calls that have no result yet.

    A sub-agent takes its turns while its caller's calls still wait, so no turn clears another's.
    """

    def __init__(self) -> None:
        self._asked: list[PendingCall] = []
        self._lock = threading.Lock()

    def add(self, calls: Iterable[ToolCall], role: str) -> None:
        """Newest turn first: a call that its framework dropped must not take a later one's result."""
        with self._lock:
            self._asked[:0] = [PendingCall(call, role) for call in calls]

    def waits_for(self, name: str) -> bool:
        with self._lock:
            return any(each.call.name == name for each in self._asked)

    def take(self, call: ToolCall) -> PendingCall:
        with self._lock:
            return self._remove([each for each in self._asked if each.call is call]) or PendingCall(call)

    def claim(self, name: str, arguments: Any, call_id: str | None = None) -> PendingCall:
        """The model's call that a tool is now running: not every framework tells a tool its call's id."""
        with self._lock:
            named = [each for each in self._asked if each.call.name == name]
            alike = [each for each in named if parsed(each.call.arguments) == arguments]
            if found := self._remove([each for each in alike if each.call.id == call_id] or alike):
                return found
            # The app changed the arguments on the way, and the result belongs to the new ones.
            edited = self._remove([each for each in named if each.call.id == call_id])
        text = json.dumps(arguments, ensure_ascii=False, default=str)
        return PendingCall(
            ToolCall(id=call_id or "", name=name, arguments=text), edited.role if edited else ""
        )

    def answered_in(
        self, history: Sequence[Message], names: Collection[str]
    ) -> Iterator[tuple[PendingCall, str]]:
        """The calls to these tools that the history's last turn answers, each with its result."""
        last = max((at for at, message in enumerate(history) if message.tool_calls), default=None)
        if last is None:
            return
        results = takewhile(lambda message: message.role == "tool", history[last + 1 :])
        told = {message.tool_call_id: message.content or "" for message in results}
        for call in history[last].tool_calls:
            if call.name in names and call.id in told:
                with self._lock:
                    same = [
                        each for each in self._asked if (each.call.id, each.call.name) == (call.id, call.name)
                    ]
                    found = self._remove(same)
                if found:
                    yield found, told[call.id]

    def _remove(self, candidates: Sequence[PendingCall]) -> PendingCall | None:
        if not candidates:
            return None
        self._asked.remove(candidates[0])
        return candidates[0]


def _finite(number: Any) -> bool:
    try:
        return math.isfinite(number)
    except (TypeError, OverflowError):
        return False


def _covered(spans: list[tuple[float, float, str]]) -> float:
    """The seconds that lie in any of these sorted spans, so that calls which wait together count once."""
    total, reached = 0.0, -math.inf
    for start, end, _ in spans:
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total
