"""LangChain's side of the guard: which tools may be called, and the wrapper of the user's own.

A LangGraph graph names its tools twice, in `bind_tools` and in its ToolNode, and the guard sees only the
first. A wrapper that replays starts no callback, so a callback under its name comes from the original.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, cast

from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableBinding
from langchain_core.tools import BaseTool, StructuredTool, Tool, tool
from langchain_core.tracers.context import register_configure_hook
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphBubbleUp
from langgraph.graph.state import CompiledStateGraph
from pydantic import Field

from tracegym.adapters.guarding import only_delegates
from tracegym.adapters.langchain.conversion import tool_output_in
from tracegym.core.errors import InputError, describe
from tracegym.rollouts.context import current
from tracegym.rollouts.fence import behind
from tracegym.rollouts.guard import Guard, marked


class _Tripwire(BaseCallbackHandler):
    raise_error = run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_retriever = True

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **_: Any) -> None:
        if context := current():
            context._guard.refuse_original(serialized["name"])

    def get(self) -> "_Tripwire | None":
        """LangChain reads it as it would a context variable. Outside an episode it is not there."""
        return self if current() else None


@cache
def _watch_for_originals() -> None:
    register_configure_hook(cast(Any, _Tripwire()), inheritable=True)


class GuardedChatOpenAI(ChatOpenAI):
    guard: Any = Field(exclude=True, repr=False)

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Any:
        bound: Any = super().bind_tools(tools, **options)
        # `with_structured_output` binds its schema as a tool, and parses the call itself.
        output = (options.get("ls_structured_output_format") or {}).get("schema")
        bound.kwargs["tools"] = [
            {**sent, "function": marked(sent["function"])}
            if "function" in sent and (given is output or self._passes(given))
            else sent
            for given, sent in zip(tools, bound.kwargs["tools"], strict=True)
        ]
        return bound

    def _passes(self, given: Any) -> bool:
        if self.guard.admitted(given):
            return True
        functions = [given]
        if type(given) in (StructuredTool, Tool):
            # A ToolStrategy's tool has no function at all.
            functions = [each for each in (given.func, given.coroutine) if each is not None]
        if not all(only_delegates(each, self._is_agent, self._is_part) for each in functions):
            return False
        # An injected config, state or store may hold anything, such as a database with a `run` method.
        return all(_model_fills_all(given, each) for each in functions)

    def _is_agent(self, value: Any) -> bool:
        if issubclass(type(value), RunnableBinding):
            value = value.bound
        if type(value) is CompiledStateGraph and "model" in value.nodes:
            # Only a graph from `create_agent`: the nodes of any other are code that may do anything.
            node = getattr(value.nodes["model"].bound, "func", None)
            if inspect.isfunction(node) and node.__module__ == create_agent.__module__:
                value = inspect.getclosurevars(node).nonlocals.get("model")
        return type(value) is GuardedChatOpenAI and value.guard is self.guard

    def _is_part(self, value: Any) -> bool:
        is_message = inspect.isclass(value) and value.__module__.startswith("langchain_core.messages")
        return is_message or value is create_agent or self.guard.admitted(value)


def _model_fills_all(given: Any, function: Callable[..., Any]) -> bool:
    """By count, since a single-input `Tool` renames its argument."""
    offered = convert_to_openai_tool(given)["function"].get("parameters", {}).get("properties", {})
    return len(inspect.signature(function).parameters) <= len(offered)


def as_tool(given: Any) -> BaseTool:
    """As a ToolNode would make it."""
    if isinstance(given, BaseTool):
        return given
    try:
        if callable(given) and not inspect.isclass(given):
            made: BaseTool = tool(given)
            return made
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"LangChain cannot make a tool of {given!r}: {describe(error)}") from error
    raise InputError(f"{given!r} is not a LangChain tool. Give a function or a BaseTool.")


def wrapped(original: BaseTool, guard: Guard) -> BaseTool:
    """A copy of the same class, so that its schema, injected arguments and settings are the original's."""
    own = guard.own(original.name, convert_to_openai_tool(original)["function"].get("parameters") or {})
    copy = original.model_copy()
    _watch_for_originals()

    def arguments_in(given: Any) -> Any:
        if isinstance(given, dict):
            return original._filter_injected_args(given)
        return {next(iter(own.parameters.get("properties") or ["input"])): given}

    def replay(tool_input: Any, *_: Any, tool_call_id: str | None = None, **__: Any) -> Any:
        result = own.replay(arguments_in(tool_input), tool_call_id)
        if tool_call_id is None:
            return result.content
        status = "error" if result.is_error else "success"
        return ToolMessage(result.content, tool_call_id=tool_call_id, name=own.name, status=status)

    async def areplay(*args: Any, **options: Any) -> Any:
        return replay(*args, **options)

    @contextmanager
    def recording(tool_input: Any, options: dict[str, Any]) -> Iterator[Callable[[Any], Any]]:
        finish = own.start(arguments_in(tool_input), options.get("tool_call_id"))
        try:
            with behind(None):
                yield partial(_report, finish)
        except GraphBubbleUp:
            raise
        except Exception as error:
            finish(describe(error), True)
            raise

    def run(tool_input: Any, *args: Any, **options: Any) -> Any:
        with recording(tool_input, options) as report:
            return report(original.run(tool_input, *args, **options))

    async def arun(tool_input: Any, *args: Any, **options: Any) -> Any:
        with recording(tool_input, options) as report:
            return report(await original.arun(tool_input, *args, **options))

    if own.live:
        vars(copy).update(run=run, arun=arun)
    else:  # a subclass may do its work in `invoke`
        vars(copy).update(run=replay, arun=areplay)
        vars(copy).update(invoke=partial(BaseTool.invoke, copy), ainvoke=partial(BaseTool.ainvoke, copy))
        # A loop of the user's own, or another framework's adapter, may call these directly.
        for name in ("func", "coroutine", "_run", "_arun"):
            if callable(function := getattr(original, name, None)):
                vars(copy)[name] = _stand_in(function, replay, awaited=name in ("coroutine", "_arun"))
    return copy


def _stand_in(
    function: Callable[..., Any], replay: Callable[[Any], Any], awaited: bool
) -> Callable[..., Any]:
    """It has the function's signature, from which LangChain reads the arguments to inject."""

    def call(*args: Any, **arguments: Any) -> Any:
        return replay(dict(zip(inspect.signature(function).parameters, args, strict=False)) | arguments)

    async def acall(*args: Any, **arguments: Any) -> Any:
        return call(*args, **arguments)

    return wraps(function)(acall if awaited else call)


def _report(finish: Callable[[str, bool], object], output: Any) -> Any:
    finish(*tool_output_in(output))
    return output
