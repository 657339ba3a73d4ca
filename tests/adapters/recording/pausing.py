"""Apps that wait for approval before each sale, and keep their state in the current folder.

As a program: resume the conversation `one` of the apps named, each into a store of its own name.
"""

import asyncio
import json
import sqlite3
import sys
from pathlib import Path

from autogen_agentchat.conditions import HandoffTermination, TextMentionTermination
from autogen_agentchat.messages import HandoffMessage
from autogen_agentchat.teams import Swarm
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt
from strands.hooks import BeforeToolCallEvent
from strands.multiagent import GraphBuilder
from strands.multiagent import Swarm as StrandsSwarm
from strands.session import FileSessionManager

import tracegym
from tests.adapters.recording.agents import AUTOGEN, LANGCHAIN, STRANDS, price
from tests.scripted import call, say


def script(request):
    """A look-up, two approvals and an answer. Ids do not vary, so equal prompts give equal histories."""
    offered = [tool["function"]["name"] for tool in request.tools]
    ask = "sell" if "sell" in offered else "transfer_to_user"
    arguments = {"item": "tea"} if ask == "sell" else {}
    turns = [
        call("price", "a", item="tea"),
        call(ask, "b", **arguments),
        call(ask, "c", **arguments),
        say("Sold."),
    ]
    return turns[sum(message.role == "tool" for message in request.messages) % 4]


def sell(item: str) -> str:
    """Sell an item."""
    return "sold"


class App:
    """One conversation. A new object of the same `name` finds the state that an earlier one left."""

    def __init__(self, url, name="one", stores=("traces.db",)):
        self.name, self.agent = name, self.build(url, name)
        for store in stores:
            self.agent = tracegym.record(self.agent, store)


class Middleware(App):
    reply = Command(resume={"decisions": [{"type": "approve"}]})

    def build(self, url, name):
        self.config = {"configurable": {"thread_id": name}}
        saver = SqliteSaver(sqlite3.connect(f"{type(self).__name__}.sqlite", check_same_thread=False))
        return self.graph(url, checkpointer=saver)

    def graph(self, url, **options):
        return LANGCHAIN.agent(
            url, (price, sell), middleware=[HumanInTheLoopMiddleware({"sell": True})], **options
        )

    def start(self, prompt="Sell tea."):
        return self.agent.invoke({"messages": [("user", prompt)]}, self.config)["messages"][-1].content

    def resume(self):
        return self.agent.invoke(self.reply, self.config)["messages"][-1].content


class InTool(Middleware):
    reply = Command(resume="yes")

    def graph(self, url, **options):
        def sell(item: str) -> str:
            """Sell an item."""
            interrupt("May I?")
            return "sold"

        return LANGCHAIN.agent(url, (price, sell), **options)


class Static(Middleware):
    reply = None

    def graph(self, url, **options):
        return LANGCHAIN.agent(url, (price, sell), interrupt_before=["tools"], **options)

    def start(self, prompt="Sell tea."):
        super().start(prompt)
        return self.resume()  # the look-up waits too


class LoneAgent(App):
    reply = "Yes."

    def build(self, url, name):
        self.file, self.loaded = Path(f"{type(self).__name__}-{name}.json"), False
        return self.team(AUTOGEN.agent(url, (price,), handoffs=["user"]))

    def team(self, agent):
        return agent

    def start(self, prompt="Sell tea."):
        return self.run(prompt)

    def resume(self):
        return self.run(self.reply)

    def run(self, task):
        async def work():
            if self.file.exists() and not self.loaded:
                await self.agent.load_state(json.loads(self.file.read_text()))
            self.loaded = True
            result = await self.agent.run(task=task)
            self.file.write_text(json.dumps(await self.agent.save_state()))
            return result.messages[-1].to_text()

        return LOOP.run_until_complete(work())


class AutoGenSwarm(LoneAgent):
    @property
    def reply(self):
        return HandoffMessage(source="user", target="clerk", content="Yes.")

    def team(self, agent):
        return Swarm(
            [agent], termination_condition=HandoffTermination("user") | TextMentionTermination("Sold.")
        )


def ask_first(event: BeforeToolCallEvent):
    if event.tool_use["name"] == "sell":
        event.interrupt("approve")


class StrandsAgent(App):
    def build(self, url, name):
        self.file = Path(f"{type(self).__name__}-{name}.json")
        return self.around(url, FileSessionManager(name, type(self).__name__))

    def member(self, url, **options):
        return STRANDS.agent(url, (price, sell), hooks=[ask_first], **options)

    def around(self, url, session):
        return self.member(url, session_manager=session)

    def start(self, prompt="Sell tea."):
        result = self.agent(prompt)
        self.file.write_text(json.dumps([each.id for each in result.interrupts or []]))
        return (result.interrupts and "waiting") or str(
            getattr(result, "results", {"clerk": result})["clerk"]
        ).strip()

    def resume(self):
        ids = json.loads(self.file.read_text())
        return self.start([{"interruptResponse": {"interruptId": each, "response": "yes"}} for each in ids])


class StrandsGraph(StrandsAgent):
    def around(self, url, session):
        builder = GraphBuilder()
        builder.add_node(self.member(url), "clerk")
        return builder.set_session_manager(session).build()


class StrandsTeam(StrandsAgent):
    def around(self, url, session):
        return StrandsSwarm([self.member(url)], session_manager=session)


#: An AutoGen team stays bound to the loop that it first ran on.
LOOP = asyncio.new_event_loop()
APPS = [Middleware, InTool, Static, LoneAgent, AutoGenSwarm, StrandsAgent, StrandsGraph, StrandsTeam]


def stores_of(kind):
    return f"{kind.__name__}.db", f"{kind.__name__}.jsonl"


if __name__ == "__main__":
    for kind in APPS:
        kind(sys.argv[1], stores=stores_of(kind)).resume()
