"""The model and tools as an agent sees them during one benchmark episode."""

import json
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from pydantic import Field

from tracegym.core.episode import Episode
from tracegym.core.errors import InfraError, LimitError, TracegymError, describe
from tracegym.core.message import ToolCall
from tracegym.core.noun import Settings
from tracegym.core.protocols import Model, Tool
from tracegym.core.seeds import derive_seed
from tracegym.core.step import Request, Sampling, Step
from tracegym.core.task import Task
from tracegym.core.tools import BadArguments, FunctionTool
from tracegym.core.trajectory import ToolResult


class Limits(Settings):
    """An episode that passes one of these is `truncated`, and scores 0."""

    max_turns: int = Field(default=12, ge=1, description="Model calls in an episode.")
    max_tokens: int = Field(default=512, ge=1, description="Tokens in one reply.")
    timeout: float = Field(default=900, gt=0, description="Seconds for an episode.")


class Session:
    """A `Model` that records each call and enforces the limits.

    Frameworks catch, wrap or retry errors each in their own way, so the cause that ends an episode
    also goes round them, through `stopped`.
    """

    def __init__(
        self, model: Model, episode: Episode, task: Task, limits: Limits, temperature: float | None, seed: int
    ) -> None:
        self.name = model.name
        self.stopped: Future[TracegymError] = Future()
        self._model, self._episode, self._task, self._limits, self._seed = model, episode, task, limits, seed
        self._sampling = Sampling(temperature=temperature, max_tokens=limits.max_tokens)
        self._lock = threading.Lock()
        self._turns = 0
        self._asked_at: dict[int, float] = {}
        self._unanswered: list[ToolCall] = []
        self._running: list[str] = []

    def stop(self, cause: TracegymError) -> TracegymError:
        """End the episode. The first cause stands."""
        with suppress(InvalidStateError):
            self.stopped.set_result(cause)
        return self.stopped.result()

    def time_out(self) -> None:
        """End the episode at its time limit. The model's server is blamed if one call took most of it."""
        limit = f"the time limit of {self._limits.timeout:g} s"
        waited = time.monotonic() - min(self._asked_at.values(), default=time.monotonic())
        if waited > self._limits.timeout / 2 and not getattr(self._model, "in_process", False):
            self.stop(InfraError(f"The model {self.name} did not answer within {limit}."))
        elif running := self._running[:1]:
            self.stop(LimitError(f"The tool {running[0]} did not return within {limit}."))
        else:
            self.stop(LimitError(f"The episode passed {limit}."))

    async def complete(self, request: Request) -> Step:
        with self._lock:
            turn = self._turns = self._turns + 1
        if turn > self._limits.max_turns:
            self.stop(LimitError(f"No answer after {self._limits.max_turns} turns."))
        self._check()
        ours = {
            "sampling": self._sampling,
            "task": self._task,
            "random_stream": derive_seed(self._seed, turn),
        }
        self._asked_at[turn] = time.monotonic()
        try:
            step = await self._model.complete(request.model_copy(update=ours))
        except TracegymError as error:
            raise self.stop(error) from None
        except Exception as error:  # the backend's code
            raise self.stop(InfraError(f"The model {self.name} failed: {describe(error)}")) from error
        finally:
            del self._asked_at[turn]
        self._check()
        self._episode.add_step(step)
        if step.finish_reason == "length":
            raise self.stop(
                LimitError(f"A reply was cut off (the limit is {self._limits.max_tokens} tokens).")
            )
        self._unanswered = list(step.output.tool_calls)
        return step

    def bind(self, tool: FunctionTool) -> Tool:
        """The tool, with its results recorded and its faults worded alike for every framework."""

        async def call(arguments: Mapping[str, Any]) -> str:
            self._check()
            asked, started = self._claim(tool.name, arguments), time.monotonic()
            self._running.append(tool.name)
            try:
                content, failed = await tool(arguments), False
            except InfraError as error:
                raise self.stop(error) from None
            except Exception as error:  # noqa: BLE001 - the benchmark's code, on the model's arguments
                content, failed = (
                    f"Error: {error if isinstance(error, BadArguments) else describe(error)}",
                    True,
                )
            finally:
                self._running.remove(tool.name)
            self._check()
            self._episode.add_tool_result(
                ToolResult(
                    call_id=asked.id,
                    name=tool.name,
                    arguments=asked.arguments,
                    content=content,
                    is_error=failed,
                    seconds=time.monotonic() - started,
                )
            )
            return content

        return Tool(tool.name, tool.description, tool.parameters, call)

    def _check(self) -> None:
        if self.stopped.done():
            raise self.stopped.result()

    def _claim(self, name: str, arguments: Mapping[str, Any]) -> ToolCall:
        """The model's call that a tool is now running: not every framework tells a tool its call's id."""
        with self._lock:
            for asked in self._unanswered:
                with suppress(ValueError, RecursionError):
                    if asked.name == name and json.loads(asked.arguments or "{}") == arguments:
                        self._unanswered.remove(asked)
                        return asked
        return ToolCall(name=name, arguments=json.dumps(arguments, ensure_ascii=False, default=str))
