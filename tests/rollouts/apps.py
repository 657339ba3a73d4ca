"""A help desk with a tool that reads and one that writes, on each framework."""

import json
from collections import Counter

import pytest
import strands
from autogen_agentchat.agents import AssistantAgent
from langchain.agents import create_agent

import tracegym
from tests.scripted import ScriptedModel
from tracegym import Benchmark, Environment, Message, Task, ToolCall, ToolResult

FRAMEWORKS = ["langchain", "autogen", "strands"]
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
blocks = pytest.mark.filterwarnings("ignore:The model called")


class Desk(Benchmark):
    system_prompt = "Help."

    def __init__(self, *recorded):
        self.recorded, self.fired = recorded, Counter()

        def refund(order: int, reason: str = "late") -> str:
            """Pay an order back.

            Args:
                order: Its number.
            """
            self.fired["refund"] += 1
            return f"refunded {order}"

        self.refund = refund

    def tasks(self, split, seed):
        return (Task(id=str(number), prompt=f"Ticket {number}") for number in range(100))

    def open(self, task):
        def status(order: int) -> str:
            """Where an order is."""
            return f"order {order} is late"

        return Environment(tools=[status])

    def verify(self, task, environment, answer):
        return answer == "done"

    def recorded_results(self, task):
        return self.recorded


def result(name, content, is_error=False, **arguments):
    return ToolResult(name=name, arguments=json.dumps(arguments), content=content, is_error=is_error)


def calls(*pairs):
    made = [
        ToolCall(id=f"c{at}", name=name, arguments=json.dumps(given))
        for at, (name, given) in enumerate(pairs)
    ]
    return Message(role="assistant", tool_calls=made)


def native(framework, function):
    return strands.tool(function) if framework == "strands" else function


def build(framework, model, tools=(), name="desk", prompt="Help.", **options):
    if framework == "langchain":
        return create_agent(model, tools, system_prompt=prompt, **options)
    if framework == "autogen":
        return AssistantAgent(
            name, model, tools=list(tools), system_message=prompt, max_tool_iterations=9, **options
        )
    return strands.Agent(
        model, tools=list(tools), name=name, system_prompt=prompt, callback_handler=None, **options
    )


class Kept(list):
    """A recorder that keeps finished runs."""

    episode_start = step = tool_result = lambda *_: None
    episode_end = list.append


def episodes(benchmark, script, function, tasks=1, **options):
    runs, model = Kept(), script if hasattr(script, "complete") else ScriptedModel(script)
    tracegym.evaluate(benchmark, model, agent=function, store=runs, tasks=tasks, **options)
    return runs


def episode(benchmark, script, function, **options):
    return episodes(benchmark, script, function, **options)[0]


def sources(run):
    return [(each.name, each.source) for each in run.tool_results]


def told(step):
    return [message.content for message in step.messages if message.role == "tool"]


def by_prompt(**scripts):
    """Each agent of a team follows the script that its system prompt names."""
    return lambda request: scripts[request.messages[0].content](request)
