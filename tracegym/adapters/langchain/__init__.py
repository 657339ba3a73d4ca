"""LangChain agents and LangGraph graphs."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.tools import BaseTool
from langchain_openai import ChatOpenAI
from langgraph.types import GraphOutput
from pydantic import SkipValidation
from pydantic_core import to_json

from tracegym.adapters.langchain.conversion import answer_in
from tracegym.adapters.langchain.guarding import GuardedChatOpenAI, as_tool, wrapped
from tracegym.adapters.langchain.recording import record
from tracegym.adapters.transport import Transport, one_at_a_time
from tracegym.core.episode import Sink
from tracegym.core.errors import InputError
from tracegym.core.protocols import Model, Paused, Say, Tool
from tracegym.core.system.threads import wait
from tracegym.core.trajectory import Task
from tracegym.rollouts.guard import Guard


class _Tool(BaseTool):
    """Not a StructuredTool, which keeps arguments named `config` or `run_manager` for itself."""

    source: SkipValidation[Tool]

    def _run(self, /, **arguments: Any) -> str:
        return wait(self._arun(**arguments))

    async def _arun(self, /, **arguments: Any) -> str:
        return await self.source.call(arguments)


class _ExactSchemas(AgentMiddleware):
    """Sends each schema as it was written: LangChain would inline `$defs` and drop titles."""

    def wrap_model_call(self, request: ModelRequest, handler: Callable[[ModelRequest], Any]) -> Any:
        tools = [tool.source.schema if isinstance(tool, _Tool) else tool for tool in request.tools]
        return handler(request.override(tools=tools))

    async def awrap_model_call(self, request: ModelRequest, handler: Callable[[ModelRequest], Any]) -> Any:
        return await self.wrap_model_call(request, handler)


class LangChainAdapter:
    def record(self, agent: Any, sink: Sink) -> Any:
        return record(agent, sink)

    def model(self, model: Model) -> ChatOpenAI:
        return ChatOpenAI(**_options(model))

    def guarded_model(self, model: Model, guard: Guard) -> ChatOpenAI:
        # An app's cache would answer every rollout of a group alike.
        return GuardedChatOpenAI(guard=guard, cache=False, **_options(model))

    def guarded_tools(
        self, given: list[Any], own: Sequence[Any], agents: Sequence[Any], guard: Guard
    ) -> list[Any]:
        tools = [*(wrapped(as_tool(each), guard) for each in own), *map(as_tool, agents)]
        return [*given, *map(guard.admit, tools)]

    def answer(self, result: Any) -> str | None:
        if isinstance(result, list) and isinstance(result[-1], BaseMessage):
            result = result[-1]
        known = isinstance(result, Mapping) and result.keys() & {"messages", "__interrupt__", "raw"}
        return _text(result) if known or isinstance(result, BaseMessage | GraphOutput) else None

    def tools(self, tools: Sequence[Tool]) -> list[Any]:
        return [
            _Tool(name=tool.name, description=tool.description, args_schema=tool.parameters, source=tool)
            for tool in one_at_a_time(tools)
        ]

    def agent(self, model: Any, tools: list[Any], system_prompt: str) -> Any:
        agent = create_agent(model, tools, system_prompt=system_prompt or None, middleware=[_ExactSchemas()])
        return agent.with_config(recursion_limit=2**31 - 1)

    async def run(self, agent: Any, prompt: str) -> str:
        if getattr(agent, "channels", None) is None:  # a chain or a chat model
            return _text(await agent.ainvoke(prompt))
        return await self.converse(agent)(prompt)

    def converse(self, agent: Any) -> Say:
        """A graph with a checkpointer keeps its own state. Anything else is given its history each turn."""
        channels, history, thread = getattr(agent, "channels", None), list[Any](), uuid.uuid4().hex
        if channels is not None and "messages" not in channels:
            raise InputError(
                "The graph's state has no `messages` to put the task in. "
                "Invoke the graph in your agent function, and return its answer."
            )

        async def say(text: str) -> str:
            history.append(HumanMessage(text))
            if channels is None:
                history.append(AIMessage(reply := _text(await agent.ainvoke([*history]))))
                return reply
            result = await _run_graph(agent, {"messages": [*history]}, thread)
            reply = _text(result)
            if agent.checkpointer:
                history.clear()
            elif isinstance(result, Mapping) and result.get("messages"):
                history[:] = result["messages"]
            else:
                history.append(AIMessage(reply))
            return reply

        return say

    async def run_on_input(self, agent: Any, task: Task) -> str | None:
        """The input is a graph's state or a chain's variables, if it has their fields, or else messages."""
        given, channels = task.input, getattr(agent, "channels", None)
        fields = getattr(agent.get_input_schema(), "model_fields", {}) if channels is None else channels
        if task.recorded_in and isinstance(given, list) and all(map(_is_message, given)):
            if channels is None:
                return _text(await agent.ainvoke(given))
            given = {"messages": given}
        if not isinstance(given, Mapping) or not given.keys() & fields.keys():
            return None
        if not task.recorded_in:  # a recorded input is whole, and is given as it was then
            if not given.keys() <= fields.keys():
                return None
            if "messages" in fields:
                given = {"messages": [HumanMessage(task.text)], **given}
        if channels is None:
            return _text(await agent.ainvoke(given))
        return _text(await _run_graph(agent, given, uuid.uuid4().hex))


async def _run_graph(agent: Any, state: Mapping[str, Any], thread: str) -> Any:
    config = {"configurable": {"thread_id": thread}} if agent.checkpointer else None
    result = await agent.ainvoke(state, config)
    stops = agent.interrupt_before_nodes or agent.interrupt_after_nodes
    if stops and config and (await agent.aget_state(config)).next:
        raise Paused("The graph stopped at an interrupt.")
    return result


def _options(model: Model) -> dict[str, Any]:
    transport = Transport(model)
    return transport.options | {
        "model": transport.name,
        "http_client": transport.client(),
        "http_async_client": transport.async_client(),
        "openai_proxy": None,
        "http_socket_options": (),  # or it warns about proxy variables, which play no part here
        "stream_usage": True,
        "use_responses_api": False,
    }


def _is_message(value: Any) -> bool:
    """In OpenAI's form. Strands' messages have a role too, and blocks with no type."""
    if not (isinstance(value, Mapping) and "role" in value):
        return False
    content = value.get("content")
    return not isinstance(content, list) or all(isinstance(each, str) or "type" in each for each in content)


def _text(result: object) -> str:
    if isinstance(result, GraphOutput):
        result = {"__interrupt__": True} if result.interrupts else result.value
    if isinstance(result, Mapping):
        if result.get("__interrupt__"):
            raise Paused("The graph stopped at an interrupt.")
        if result.get("structured_response") is not None:
            result = result["structured_response"]
        elif result.keys() >= {"raw", "parsed"}:
            result = result["parsed"]
        elif result.get("messages"):
            last = convert_to_messages(result["messages"][-1:])[0]
            # As in a recording: a graph that adds no message has its answer in its other fields.
            result = (answer_in({**result, "messages": [last]}) or "") if last.type == "human" else last
    if isinstance(result, BaseMessage):
        result = result.text
    return str(result) if isinstance(result, str) else to_json(result, fallback=str).decode()
