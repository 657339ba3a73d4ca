"""AutoGen's side of the guard: which tools may be called, and the wrappers of the user's own."""

import inspect
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, cast

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import Handoff
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import CancellationToken
from autogen_core.tools import (
    BaseTool,
    FunctionTool,
    StaticStreamWorkbench,
    StaticWorkbench,
    TextResultContent,
    Tool,
    ToolResult,
    ToolSchema,
    Workbench,
)
from autogen_ext.models.openai import OpenAIChatCompletionClient
from pydantic import BaseModel

from tracegym.adapters.guarding import only_delegates, variable_of_caller
from tracegym.core.errors import InputError, describe
from tracegym.rollouts.fence import behind
from tracegym.rollouts.guard import Guard, marked

_HANDOFF = cast(FunctionTool, Handoff(target="anyone").handoff_tool)._func.__code__


class GuardedClient(OpenAIChatCompletionClient):
    guard: Guard

    async def create(self, messages: Any, *, tools: Any = (), **options: Any) -> Any:
        return await super().create(messages, tools=self._sent(tools), **options)

    def create_stream(self, messages: Any, *, tools: Any = (), **options: Any) -> AsyncGenerator[Any, None]:
        return super().create_stream(messages, tools=self._sent(tools), **options)

    def _sent(self, tools: Sequence[Tool | ToolSchema]) -> list[Any]:
        schemas = [each.schema if isinstance(each, Tool) else each for each in tools]
        names = Counter(schema["name"] for schema in schemas)
        held = [
            tool
            for bench in variable_of_caller("autogen_agentchat.", "_call_llm", "workbench") or ()
            if type(bench) in (StaticWorkbench, StaticStreamWorkbench) and not bench._tool_overrides
            for tool in bench._tools
        ]
        passing = {tool.name for tool in held if names[tool.name] == 1 and self._passes(tool)}
        return [
            marked(schema) if schema["name"] in passing or self._passes(given) else schema
            for given, schema in zip(tools, schemas, strict=True)
        ]

    def _passes(self, tool: Any) -> bool:
        if self.guard.admitted(tool):
            return True
        if type(tool) in (AgentTool, TeamTool):
            return self._is_agent(tool._task_runner)
        return type(tool) is FunctionTool and (
            getattr(tool._func, "__code__", None) is _HANDOFF
            or only_delegates(tool._func, self._is_agent, self._is_part)
        )

    def _is_agent(self, value: Any) -> bool:
        """Any other kind of member, such as a code executor, acts without a tool call."""
        if type(value).__module__.startswith("autogen_agentchat.teams."):
            return all(map(self._is_agent, getattr(value, "_participants", [None])))
        client = value._model_client if type(value) is AssistantAgent else value
        return type(client) is GuardedClient and client.guard is self.guard

    def _is_part(self, value: Any) -> bool:
        return value is AssistantAgent or self.guard.admitted(value)


class _OwnTool(BaseTool[BaseModel, Any]):
    def __init__(self, original: BaseTool[Any, Any], guard: Guard) -> None:
        super().__init__(original.args_type(), str, original.name, original.description)
        self._original, self._schema = original, original.schema.copy()
        self._own = guard.own(original.name, self._schema.get("parameters") or {})

    @property
    def schema(self) -> ToolSchema:
        return self._schema

    async def run(self, args: BaseModel, cancellation_token: CancellationToken) -> str:
        return await self.run_json(args.model_dump(mode="json"), cancellation_token)

    async def run_json(
        self, args: Mapping[str, Any], cancellation_token: CancellationToken, call_id: str | None = None
    ) -> str:
        if not self._own.live:
            result = self._own.replay(args, call_id)
            if result.is_error:
                raise RuntimeError(result.content)  # the model is told the message alone
            return result.content
        finish = self._own.start(args, call_id)
        try:
            with behind(None):
                value = await self._original.run_json(args, cancellation_token, call_id)
        except Exception as error:
            finish(str(error), True)
            raise
        finish(text := self._original.return_value_as_string(value), False)
        return text


class _OwnWorkbench(StaticWorkbench):
    """A workbench, such as an MCP server's, which is asked for its tools and is otherwise left alone."""

    def __init__(self, original: Workbench, guard: Guard) -> None:
        super().__init__([])
        self._original, self._guard = original, guard

    async def list_tools(self) -> list[ToolSchema]:
        with behind(None):
            return [self._guard.admit(schema.copy()) for schema in await self._original.list_tools()]

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> ToolResult:
        schemas = {schema["name"]: schema.get("parameters") for schema in await self.list_tools()}
        own = self._guard.own(name, schemas.get(name) or {})
        if not own.live:
            told = own.replay(arguments or {}, call_id)
            return ToolResult(
                name=name, result=[TextResultContent(content=told.content)], is_error=told.is_error
            )
        finish = own.start(arguments or {}, call_id)
        with behind(None):
            result = await self._original.call_tool(name, arguments, cancellation_token, call_id)
        finish(result.to_text(), result.is_error)
        return result


def guarded_tools(given: list[Any], own: Sequence[Any], agents: Sequence[Any], guard: Guard) -> list[Any]:
    """An agent takes tools or workbenches, never both: with a workbench in `own`, all are workbenches."""
    benches = [_OwnWorkbench(each, guard) for each in own if isinstance(each, Workbench)]
    wrapped = [_OwnTool(_as_tool(each), guard) for each in own if not isinstance(each, Workbench)]
    tools = [guard.admit(tool) for tool in (*given, *wrapped, *map(_as_tool, agents))]
    for tool in (*given, *wrapped):
        guard.admit(tool.schema)  # all that an agent of the user's own making may pass on
    return [StaticStreamWorkbench(tools), *benches] if benches else tools


def _as_tool(given: Any) -> BaseTool[Any, Any]:
    """As an AssistantAgent would make it."""
    if isinstance(given, BaseTool):
        return given
    try:
        if callable(given) and not inspect.isclass(given):
            return FunctionTool(given, description=given.__doc__ or "")
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise InputError(f"AutoGen cannot make a tool of {given!r}: {describe(error)}") from error
    raise InputError(f"{given!r} is not an AutoGen tool. Give a function, a BaseTool or a Workbench.")
