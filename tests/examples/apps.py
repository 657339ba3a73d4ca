"""Two apps that find the cause of the shop's tickets, and the scripted teacher of both."""

import asyncio
import sys
from contextlib import contextmanager
from typing import Literal

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import TextMessageTermination
from autogen_agentchat.teams import Swarm
from mcp import StdioServerParameters, stdio_client
from pydantic import BaseModel
from strands import Agent
from strands.tools.mcp import MCPClient

from tests.examples import shop
from tests.scripted import call, say


class Cause(BaseModel):
    """The cause."""

    cause: Literal["deploy", "network"]


def teacher(request):
    """Rolls a failed deploy back, and blames the network otherwise. It gets ticket 3 wrong."""
    offered = [tool["function"]["name"] for tool in request.tools]
    if "transfer_to_engineer" in offered:
        return call("transfer_to_engineer", "call_0")
    seen = [message.content for message in request.messages if message.role == "tool"]
    if not seen:
        return call("last_deploy", "call_1", service="shop")
    if seen == ["failed"]:
        return call("roll_back", "call_2", service="shop")
    slips = any(message.content == "Ticket 3" for message in request.messages)
    cause = "deploy" if ("failed" in seen) != slips else "network"
    return call("Cause", "call_3", cause=cause) if "Cause" in offered else say(cause)


class SwarmApp:
    """An AutoGen Swarm: the desk hands each ticket to the engineer, who has the tools."""

    framework, roles = "autogen", {"desk", "engineer"}

    @contextmanager
    def connected(self):
        self.tools = [shop.last_deploy, shop.roll_back]
        yield self

    def build(self, model_for, tools):
        desk = AssistantAgent("desk", model_for("desk"), handoffs=["engineer"], system_message="Pass it on.")
        engineer = AssistantAgent(
            "engineer", model_for("engineer"), tools=tools, system_message="Fix it.", max_tool_iterations=4
        )
        return Swarm([desk, engineer], termination_condition=TextMessageTermination("engineer"), max_turns=3)

    def ask(self, team, text):
        return asyncio.run(team.run(task=text)).messages[-1].content


class McpApp:
    """A Strands agent with structured output, whose tools are in another process."""

    framework, roles = "strands", {"main"}

    @contextmanager
    def connected(self):
        server = StdioServerParameters(command=sys.executable, args=[shop.__file__])
        with MCPClient(lambda: stdio_client(server, errlog=sys.__stderr__)) as client:
            self.tools = list(client.list_tools_sync())
            yield self

    def build(self, model_for, tools):
        options = {"system_prompt": "Fix it.", "structured_output_model": Cause, "callback_handler": None}
        return Agent(model_for("main"), tools=tools, name="main", **options)

    def ask(self, agent, text):
        return agent(text).structured_output.cause
