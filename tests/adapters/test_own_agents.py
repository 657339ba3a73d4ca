"""`Adapter.run` and `Adapter.tools` with agents, graphs and teams that a user built."""

import asyncio
import gc
import json
from typing import TypedDict

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat
from langchain.agents import create_agent
from langgraph.graph import START, MessagesState, StateGraph
from strands import Agent
from strands.multiagent import GraphBuilder, Swarm

from tests.adapters.test_stock_agents import calls, tool
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym import InfraError, InputError, LimitError, Step
from tracegym.core.specs import open_adapter


def member(framework, model, name, tools=()):
    adapter = open_adapter(framework)
    native, tools = adapter.model(model), adapter.tools(tools)
    if framework == "langchain":
        return create_agent(native, tools, name=name)
    if framework == "autogen":
        return AssistantAgent(name, native, tools=tools, max_tool_iterations=5)
    return Agent(native, tools=tools, name=name, callback_handler=None)


def langchain_graph(first, second):
    graph = StateGraph(MessagesState).add_sequence([("a", first), ("b", second)])
    return graph.add_edge(START, "a").compile()


def autogen_team(*members):
    return RoundRobinGroupChat(list(members), max_turns=2)


def autogen_flow(first, second):
    graph = DiGraphBuilder().add_node(first).add_node(second).add_edge(first, second)
    return GraphFlow([first, second], graph.build())


def strands_graph(first, second):
    graph = GraphBuilder()
    graph.add_node(second, "b")
    graph.add_node(first, "a")
    graph.add_edge("a", "b")
    graph.set_max_node_executions(5)
    return graph.build()


def strands_swarm(*members):
    return Swarm(list(members))


each_group = pytest.mark.parametrize(
    "group", [langchain_graph, autogen_team, autogen_flow, strands_graph, strands_swarm]
)


async def run_group(group, last, tools=()):
    """Two members in a row; `last` is the model of the second."""
    framework = group.__name__.partition("_")[0]
    handoff = [call("handoff_to_agent", agent_name="b", message="Yours.")] if group is strands_swarm else []
    first = member(framework, ScriptedModel(in_turn(*handoff, say("first"))), "a")
    return await open_adapter(framework).run(group(first, member(framework, last, "b", tools)), "Go.")


@each_group
@pytest.mark.parametrize(("text", "finish"), [(" last\n", "stop"), ("", "stop"), ("la", "length")])
def test_a_group_answers_with_its_last_members_text(group, text, finish):
    class Model(ScriptedModel):
        async def complete(self, request):
            return Step.answering(request, say(text), finish_reason=finish)

    assert asyncio.run(run_group(group, Model(None))) == text


@each_group
def test_a_members_error_reaches_the_caller(group):
    def script(_):
        raise InfraError("rate limit")

    model = ScriptedModel(script)
    # An AutoGen team turns every error into a RuntimeError.
    with pytest.raises(RuntimeError if "autogen" in group.__name__ else InfraError, match="rate limit"):
        asyncio.run(run_group(group, model))
    assert len(model.requests) == 1


@each_group
@pytest.mark.parametrize("during", ["model", "tool"])
def test_cancelling_a_group_leaves_nothing(group, during, caplog):
    async def main():
        started, stopped = asyncio.Event(), asyncio.Event()

        async def hang(_):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        model = ScriptedModel(lambda _: call("echo"))
        if during == "model":
            model.complete = hang
        task = asyncio.create_task(run_group(group, model, [tool(hang)]))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        for _ in range(20):
            await asyncio.sleep(0)
        assert stopped.is_set()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert len(model.requests) == (during == "tool")

    asyncio.run(main())
    gc.collect()
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []


def test_a_swarm_that_hits_its_own_limit_is_a_limit_error():
    with pytest.raises(LimitError, match="own limit"):
        models = ScriptedModel(in_turn(call("handoff_to_agent", agent_name="b", message="."), say("."))), None
        swarm = Swarm(
            [member("strands", m, name) for m, name in zip(models, "ab", strict=True)], max_handoffs=1
        )
        asyncio.run(open_adapter("strands").run(swarm, "Go."))


def test_a_graph_without_messages_is_refused():
    class State(TypedDict):
        question: str

    graph = StateGraph(State).add_node("a", lambda state: state).add_edge(START, "a").compile()
    with pytest.raises(InputError, match="no `messages`"):
        asyncio.run(open_adapter("langchain").run(graph, "Go."))


@pytest.mark.parametrize("framework", ["langchain", "autogen", "strands"])
def test_tools_keep_their_schema_and_order_in_a_users_agent(framework):
    events = []

    async def slow(arguments):
        events.append(arguments["n"])
        await asyncio.sleep(0.002)
        events.append(arguments["n"])
        return "ok"

    model = ScriptedModel(in_turn(calls({"n": 0}, {"n": 1}), say("done")))
    assert (
        asyncio.run(open_adapter(framework).run(member(framework, model, "a", [tool(slow)]), "Go.")) == "done"
    )
    assert json.dumps(model.requests[1].tools) == json.dumps([tool().schema])
    assert events == [0, 0, 1, 1]


@pytest.mark.parametrize("framework", ["langchain", "strands"])
def test_tools_work_in_a_blocking_run(framework):
    model = ScriptedModel(in_turn(calls({"n": 0}, {"n": 1}), say("done")))
    agent = member(framework, model, "a", [tool()])
    agent.invoke({"messages": [("user", "Go.")]}) if framework == "langchain" else agent("Go.")
    assert [message.content for message in model.requests[1].messages[-2:]] == ['{"n": 0}', '{"n": 1}']
