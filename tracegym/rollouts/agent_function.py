"""The user's own function as the agent of an episode."""

import inspect
import json
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InfraError, InputError, LimitError, TracegymError, describe, warn
from tracegym.core.message import Message
from tracegym.core.protocols import Adapter, Model, Say, Tool
from tracegym.core.registry import registry
from tracegym.core.specs import is_adapter, open_adapter
from tracegym.core.system.references import is_reference, load_reference, name_of
from tracegym.core.system.threads import Worker
from tracegym.core.trajectory import Step, Task, Trajectory
from tracegym.rollouts.context import Context, running
from tracegym.rollouts.dialogue import Dialogue
from tracegym.rollouts.fence import Allowed, Fence
from tracegym.rollouts.guard import Guard, GuardedAdapter
from tracegym.rollouts.interception import fenced, importing_agent
from tracegym.rollouts.replay import replay_of
from tracegym.rollouts.session import OVER, Session
from tracegym.rollouts.usage import AgentUsage


@dataclass(frozen=True)
class AgentFunction:
    """A function of one `Context`. A sync one gets a thread of its own in each episode."""

    function: Callable[..., Any]
    name: str = "The agent function"
    #: The model of each role that does not run on the runner's.
    kept: Mapping[str, Model] = field(default_factory=dict)
    live_tools: Collection[str] = ()
    #: Makes it an error never to call the runner's model.
    training: bool = False
    usage: AgentUsage = field(default_factory=AgentUsage)

    def check_fence(self, allowed: Allowed) -> None:
        """Raises InputError if it cannot be held to this. A function can, since it runs in this process."""

    async def act(self, session: Session, tools: Sequence[Tool], benchmark: Benchmark, fence: Fence) -> str:
        """Run it as a task of its own, since it sets `current()`."""
        try:
            guard = Guard(session, fence, replay_of(benchmark, session), self.usage)
            return await self.answer(guard, tools, benchmark)
        except (InfraError, InputError, LimitError) as error:
            if isinstance(error, LimitError) and not session.stopped.done() and error.args == (OVER,):
                error = InputError(
                    f"{self.name} used a model or tool of an earlier episode. Make them anew in each."
                )
            raise session.stop(error) from None
        except TracegymError:
            raise
        except ImportError as error:
            raise session.stop(InputError(f"{self.name} cannot run: {_located(error)}")) from error
        except Exception as error:  # the user's code
            raise TracegymError(_located(error)) from error

    async def answer(self, guard: Guard, tools: Sequence[Tool], benchmark: Benchmark) -> str:
        """The function is called for each turn, unless it returns an agent, which then takes them all."""
        dialogue, prompt = guard.session.dialogue, benchmark.system_prompt_for(guard.session.task)
        agent: Say | None = None

        async def say(text: str) -> str:
            nonlocal agent
            running.set(context := Context(guard, tools, prompt, self.kept))
            if agent is None:
                made = _answer_of(await worker.call(self.function, context), context.task, dialogue)
                if isinstance(made, str):
                    return made
                agent = made
            return await agent(text)

        with closing(Worker()) as worker, fenced(guard.fence):
            return await dialogue.play(say)

    def review(self, trajectories: Sequence[Trajectory]) -> None:
        self.usage.review(self.name, trajectories, self.kept, self.live_tools, self.training)


def open_agent(spec: str | Callable[..., Any]) -> Adapter | AgentFunction:
    """An adapter, for its stock agent, or the function that `spec` is or names."""
    if isinstance(spec, str) and (not is_reference(spec) or spec in registry().entries("adapter")):
        return open_adapter(spec)
    name = spec if isinstance(spec, str) else name_of(spec)
    try:
        with importing_agent():
            made: Any = load_reference(spec) if isinstance(spec, str) else spec
    except InputError as error:
        if not isinstance(error.__cause__, SystemExit):
            raise
        raise InputError(
            f"Cannot load {name}: it exits on import. Put its script under `__main__`."
        ) from error
    if is_adapter(made):
        adapter: Adapter = made() if isinstance(made, type) else made
        return adapter
    remedy = "Give a function of one argument, `def run(ctx)`, that returns an answer or an agent."
    if registry().framework_of(made):
        raise InputError(f"{name} is an agent that has its model already. {remedy}")
    if not callable(made) or inspect.isclass(made):
        raise InputError(f"{name} is not an adapter or a function. {remedy}")
    if inspect.isgeneratorfunction(made) or inspect.isasyncgenfunction(made):
        raise InputError(f"{name} yields. {remedy}")
    try:
        inspect.signature(made).bind("ctx")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be called with a context: {error}. {remedy}") from error
    return AgentFunction(made, name)


def _answer_of(returned: Any, task: Task, dialogue: Dialogue) -> str | Say:
    """The answer in what the function returned or, for a framework's agent, the way to ask it."""
    if isinstance(returned, str):
        return returned.value if isinstance(returned, Enum) else str(returned)
    if returned is None:  # perhaps for want of a reply that the model should have given
        raise TracegymError("The agent function returned None. Return the answer, or an agent to run.")
    for part in _parts(returned):
        if framework := registry().framework_of(part):
            adapter = open_adapter(framework)
            if isinstance(adapter, GuardedAdapter) and (answer := adapter.answer(returned)) is not None:
                return answer
            if part is returned:
                if not any(hasattr(part, verb) for verb in ("run", "ainvoke", "stream_async")):
                    break
                if dialogue.is_stepwise:
                    return dialogue.speaker(adapter, returned)
                return lambda _: _run(adapter, returned, task)
    return _text(returned)


async def _run(adapter: Adapter, agent: Any, task: Task) -> str:
    """An adapter's optional `run_on_input` gives None, and runs nothing, for an input of another shape."""
    if task.input is not None and hasattr(adapter, "run_on_input"):
        answer: str | None = await adapter.run_on_input(agent, task)
        if answer is not None:
            return answer
    if task.recorded_in and task.prompt and task.input is not None:
        warn(
            "A recorded run had more input than its prompt, and the agent was given the prompt alone. "
            "Run the agent on ctx.task.input inside your function, and return its result."
        )
    return await adapter.run(agent, task.text)


def _parts(returned: Any) -> Iterator[Any]:
    """What may show its framework: a graph's state is a plain dict that holds lists of messages."""
    yield returned
    for value in returned.values() if isinstance(returned, Mapping) else [returned]:
        if isinstance(value, list | tuple):
            yield from value[-1:]
    if isinstance(returned, Mapping):
        yield returned.get("raw")  # of LangChain's `with_structured_output(include_raw=True)`


def _text(value: Any) -> str:
    if isinstance(value, Step | Message):
        return (value.output if isinstance(value, Step) else value).content or ""
    if isinstance(value, Mapping) and value.get("role") == "assistant" and "content" in value:
        content = value["content"] or ""
        if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
            return "".join(part.get("text", "") for part in content)
        return _text(content)
    if isinstance(value, BaseModel):
        return value.model_dump_json()
    holds_others = isinstance(value, Mapping | list | tuple | Enum) or is_dataclass(value)
    try:
        if not isinstance(value, Iterator | bytes):
            plain = to_jsonable_python(value, fallback=str if holds_others else None, bytes_mode="base64")
            return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    except PydanticSerializationError:
        pass
    raise InputError(
        f"The agent function returned a {type(value).__name__}. Return text, a dict, a pydantic model, "
        "or a framework's message, result or agent."
    )


def _located(error: Exception) -> str:
    """The error, and the last line of the user's own that led to it."""
    libraries = (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        str(Path(__file__).parents[1]),
        "<",
    )
    own = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(libraries)
    ]
    return (
        f"{describe(error)} ({Path(own[-1].filename).name}, line {own[-1].lineno})"
        if own
        else describe(error)
    )
