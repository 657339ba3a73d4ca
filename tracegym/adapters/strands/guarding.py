"""Strands' side of the guard: which tools may be called, and the wrappers of the user's own."""

import inspect
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import strands
from strands import Agent, tool
from strands.agent._agent_as_tool import _AgentAsTool
from strands.models.openai import OpenAIModel
from strands.multiagent import Swarm
from strands.tools import ToolProvider
from strands.tools.decorator import DecoratedFunctionTool
from strands.tools.registry import ToolRegistry
from strands.tools.structured_output._structured_output_tool import StructuredOutputTool
from strands.types.tools import AgentTool, ToolGenerator, ToolSpec, ToolUse

from tracegym.adapters.guarding import only_delegates, variable_of_caller
from tracegym.adapters.strands.conversion import text_of
from tracegym.core.errors import InputError, describe
from tracegym.rollouts.fence import behind
from tracegym.rollouts.guard import Guard, marked


class GuardedModel(OpenAIModel):
    guard: Guard

    def stream(
        self, messages: Any, tool_specs: Any = None, *args: Any, **options: Any
    ) -> AsyncGenerator[Any, None]:
        # Not `invocation_state["agent"]`, which the parallel nodes of a Graph overwrite for each other.
        agent = variable_of_caller("strands.event_loop.", "terminal", "agent")
        registries = [agent.tool_registry.registry, agent.tool_registry.dynamic_tools] if agent else []

        def passes(name: str) -> bool:
            held = [registry[name] for registry in registries if name in registry]
            return bool(held) and all(map(self._passes, held))

        sent: Any = tool_specs and [marked(spec) if passes(spec["name"]) else spec for spec in tool_specs]
        return super().stream(messages, sent, *args, **options)

    def _passes(self, held: Any) -> bool:
        if self.guard.admitted(held) or type(held) is StructuredOutputTool:
            return True
        if type(held) is _AgentAsTool:
            return self._is_agent(held.agent)
        return type(held) is DecoratedFunctionTool and (
            getattr(held._tool_func, "__module__", None) == Swarm.__module__
            or only_delegates(held._tool_func, self._is_agent, self._is_part)
        )

    def _is_agent(self, value: Any) -> bool:
        model = value.model if type(value) is Agent else value
        return type(model) is GuardedModel and model.guard is self.guard

    def _is_part(self, value: Any) -> bool:
        return value is Agent or value is strands or self.guard.admitted(value)


class _OwnTool(AgentTool):
    def __init__(self, original: AgentTool, guard: Guard) -> None:
        super().__init__()
        schema = original.tool_spec["inputSchema"]
        self._original, self._own = original, guard.own(original.tool_name, schema.get("json", schema))

    @property
    def tool_name(self) -> str:
        return self._original.tool_name

    @property
    def tool_spec(self) -> ToolSpec:
        return self._original.tool_spec

    @property
    def tool_type(self) -> str:
        return self._original.tool_type

    async def stream(
        self, tool_use: ToolUse, invocation_state: dict[str, Any], **options: Any
    ) -> ToolGenerator:
        call_id = tool_use["toolUseId"]
        if not self._own.live:
            told = self._own.replay(tool_use["input"], call_id)
            status = "error" if told.is_error else "success"
            yield {"toolUseId": call_id, "status": status, "content": [{"text": told.content}]}
            return
        finish, event = self._own.start(tool_use["input"], call_id), None
        try:
            async for event in _unfenced(self._original.stream(tool_use, invocation_state, **options)):
                if result := getattr(event, "tool_result", None):  # Strands reads no further than this
                    finish(text_of(result["content"]), result["status"] == "error")
                yield event
        except Exception as error:
            finish(describe(error), True)
            raise
        if isinstance(event, Mapping) and "content" in event:
            finish(text_of(event["content"]), event.get("status") == "error")


async def _unfenced(events: ToolGenerator) -> ToolGenerator:
    """The fence is back up whenever the agent has an event."""
    while True:
        with behind(None):
            try:
                event = await anext(events)
            except StopAsyncIteration:
                return
        yield event


class _Provider(ToolProvider):
    """An MCP client, say, which its agent still starts and stops."""

    def __init__(self, original: ToolProvider, prepare: Callable[[AgentTool], AgentTool]) -> None:
        self._original, self._prepare = original, prepare

    async def load_tools(self, **options: Any) -> Sequence[AgentTool]:
        with behind(None):
            return [self._prepare(each) for each in await self._original.load_tools(**options)]

    def add_consumer(self, consumer_id: Any, **options: Any) -> None:
        self._original.add_consumer(consumer_id, **options)

    def remove_consumer(self, consumer_id: Any, **options: Any) -> None:
        self._original.remove_consumer(consumer_id, **options)


def guarded_tools(given: list[Any], own: Sequence[Any], agents: Sequence[Any], guard: Guard) -> list[Any]:
    return [*given, *_prepared(own, partial(_wrapped, guard)), *_prepared(agents, guard.admit)]


def _wrapped(guard: Guard, original: AgentTool) -> AgentTool:
    return guard.admit(_OwnTool(original, guard))


def _prepared(tools: Sequence[Any], prepare: Callable[[AgentTool], AgentTool]) -> Iterator[Any]:
    for given in tools:
        if isinstance(given, ToolProvider):
            yield _Provider(given, prepare)
        elif isinstance(given, list | tuple):
            yield from _prepared(given, prepare)
        else:
            yield from map(prepare, _as_tools(given))


def _as_tools(given: Any) -> list[AgentTool]:
    """As an Agent would make them: a module or a path may hold several."""
    if isinstance(given, AgentTool):
        return [given]
    registry = ToolRegistry()
    try:
        registry.process_tools([tool(given) if inspect.isroutine(given) else given])
    except (TypeError, ValueError) as error:
        raise InputError(f"Strands cannot make a tool of {given!r}: {describe(error)}") from error
    if not registry.registry:
        raise InputError(f"{given!r} is not a Strands tool. Give a function, an AgentTool or an MCPClient.")
    return list(registry.registry.values())
