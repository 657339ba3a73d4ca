"""A small tool loop with no framework."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tracegym.core.episode import Sink
from tracegym.core.errors import InputError
from tracegym.core.message import Message, ToolCall
from tracegym.core.protocols import Model, Say, Tool
from tracegym.core.trajectory import Request


@dataclass
class PlainAgent:
    """Calls the model, and the tools it asks for, until it replies with text alone."""

    model: Model
    tools: Sequence[Tool]
    system_prompt: str

    async def run(self, prompt: str, history: list[Message] | None = None) -> str:
        """The turn is added to `history`."""
        messages = [] if history is None else history
        if self.system_prompt and not messages:
            messages.append(Message(role="system", content=self.system_prompt))
        messages.append(Message(role="user", content=prompt))
        schemas = [tool.schema for tool in self.tools]
        while True:
            output = (await self.model.complete(Request(messages=messages, tools=schemas))).output
            messages.append(output.model_copy(update={"reasoning": None}))  # as the frameworks do
            if not output.tool_calls:
                return output.content or ""
            for call in output.tool_calls:
                messages.append(Message(role="tool", content=await self._call(call), tool_call_id=call.id))

    async def _call(self, call: ToolCall) -> str:
        tool = next((tool for tool in self.tools if tool.name == call.name), None)
        if tool is None:
            return f"Error: there is no tool named {call.name}."
        try:
            arguments = json.loads(call.arguments or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return "Error: the arguments are not a JSON object."
        return await tool.call(arguments)


class PlainAdapter:
    def record(self, agent: Any, sink: Sink) -> Any:
        raise InputError("The plain agent runs under `collect` and `eval`, which record it: pass --store.")

    def model(self, model: Model) -> Model:
        return model

    def tools(self, tools: Sequence[Tool]) -> list[Tool]:
        return list(tools)

    def agent(self, model: Model, tools: list[Tool], system_prompt: str) -> PlainAgent:
        return PlainAgent(model, tools, system_prompt)

    async def run(self, agent: PlainAgent, prompt: str) -> str:
        return await agent.run(prompt)

    def converse(self, agent: PlainAgent) -> Say:
        return partial(agent.run, history=[])
