"""The ways of pausing and resuming that only one framework has."""

import asyncio
import contextlib
from typing import TypedDict

import pytest
from autogen_agentchat.agents import BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.conditions import HandoffTermination
from autogen_agentchat.messages import HandoffMessage, TextMessage
from autogen_agentchat.teams import Swarm
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt
from strands import ToolContext, tool
from strands.hooks import BeforeNodeCallEvent

import tracegym
from tests.adapters.recording import test_autogen, test_strands
from tests.adapters.recording.agents import CALLS, LANGCHAIN, price
from tests.adapters.recording.pausing import InTool, Middleware, Static
from tests.adapters.recording.test_langchain import (
    around,
    nothing_is_left_in_memory,  # noqa: F401
)
from tests.adapters.recording.test_pauses import assert_whole
from tests.scripted import call, openai_server, say

SELL = {"messages": [("user", "Sell tea.")]}
THREAD = {"configurable": {"thread_id": "1"}}


class Alert(TypedDict, total=False):
    host: str
    verdict: str


def triage(saver, **options):
    graph = StateGraph(Alert).add_node("ask", lambda _: {"verdict": interrupt("Which?")})
    return tracegym.record(graph.add_edge(START, "ask").compile(saver, **options))


def graph_of(kind, url, **options):
    return kind.graph(None, url, **options)


def test_a_graph_without_messages_keeps_its_input(stored):
    graph = triage(InMemorySaver())
    graph.invoke({"host": "a"}, THREAD)
    graph.invoke(Command(resume="benign"), THREAD)
    [run] = stored()
    assert (run.task.input, run.answer) == ({"host": "a"}, '{"host": "a", "verdict": "benign"}')


@pytest.mark.parametrize("in_a_block", [False, True])
def test_a_new_conversation_on_the_thread_is_no_resumption(in_a_block, stored):
    graph = triage(InMemorySaver())
    with tracegym.episode() if in_a_block else contextlib.nullcontext():
        graph.invoke({"host": "a"}, THREAD)
        graph.invoke({"host": "b"}, THREAD)
        graph.invoke(Command(resume="benign"), THREAD)
    graph.invoke(None, THREAD)
    expected = [("a", "done")] if in_a_block else [("a", "paused"), ("b", "done")]
    assert [(run.task.input["host"], run.status) for run in stored() if run.task] == expected


def test_one_thread_id_in_two_checkpointers_with_edited_states(stored):
    first, second = (triage(InMemorySaver()) for _ in range(2))
    first.invoke({"host": "a"}, THREAD)
    second.invoke({"host": "b"}, THREAD)
    first.update_state(THREAD, {"host": "c"})
    edited = first.update_state(THREAD, {"verdict": "benign"}, as_node="ask")
    first.invoke(None, edited)
    assert [(run.task.input["host"], run.status) for run in stored()] == [("a", "done"), ("b", "paused")]


def test_an_edited_state_in_an_async_checkpointer(stored):
    async def main():
        async with AsyncSqliteSaver.from_conn_string("state.sqlite") as saver:
            graph = triage(saver, interrupt_before=["ask"])
            await graph.ainvoke({"host": "a"}, THREAD)
            await graph.aupdate_state(THREAD, {"verdict": "benign"}, as_node="ask")
            await graph.ainvoke(None, THREAD)

    asyncio.run(main())
    assert [(run.task.input, run.status) for run in stored()] == [({"host": "a"}, "done")]


def test_a_resumption_from_a_named_checkpoint(stored):
    graph = triage(InMemorySaver(), interrupt_before=["ask"])
    graph.invoke({"host": "a"}, THREAD)
    graph.invoke(None, graph.get_state(THREAD).config)
    graph.invoke(Command(resume="benign"), THREAD)
    assert [run.status for run in stored()] == ["done"]


@pytest.mark.parametrize("kind", [Middleware, InTool, Static])
@pytest.mark.parametrize("recorded", ["subgraph", "parent", "both"])
def test_a_subgraph_pauses(kind, recorded, url, stored):
    inner = graph_of(kind, url)
    graph = around(inner if recorded == "parent" else tracegym.record(inner), checkpointer=InMemorySaver())
    graph = graph if recorded == "subgraph" else tracegym.record(graph)
    graph.invoke(SELL, THREAD)
    while graph.get_state(THREAD).next:
        assert [run.status for run in stored()] == ["paused"]
        graph.invoke(kind.reply, THREAD)
    [run] = stored()
    assert_whole(run)


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("sync", [False, True])
def test_a_stream_that_is_left_at_the_interrupt(sync, in_blocks, url, stored):
    graph = tracegym.record(graph_of(Middleware, url, checkpointer=InMemorySaver()))

    async def until_interrupt(given):
        async for update in graph.astream(given, THREAD):
            if "__interrupt__" in update:
                break

    async def main():
        for given in (SELL, Middleware.reply, Middleware.reply):
            with tracegym.episode() if in_blocks else contextlib.nullcontext():
                if sync:
                    any("__interrupt__" in update for update in graph.stream(given, THREAD))
                else:
                    await until_interrupt(given)

    asyncio.run(main())
    [run] = stored()
    assert_whole(run)


def test_a_refused_call_is_a_result_and_a_wrong_reply_leaves_the_run_paused(url, stored):
    app = Middleware(url)
    app.start()
    app.agent.invoke(Command(resume={"decisions": [{"type": "reject", "message": "Not today."}]}), app.config)
    with pytest.raises(ValueError, match="decision"):
        app.agent.invoke(Command(resume={"decisions": []}), app.config)
    [run] = stored()
    refusal = run.tool_results[-1]
    assert (run.status, refusal.call_id, refusal.name, refusal.is_error) == ("paused", "b", "sell", True)
    assert "Not today." in refusal.content


def test_a_call_that_an_interrupted_node_repeats_is_recorded_once(stored):
    def stock(item: str) -> str:
        """How many are left."""
        return interrupt("May I look?")

    with openai_server(lambda _: CALLS) as server:
        model = LANGCHAIN.model(server.url)
        graph = StateGraph(MessagesState)
        graph.add_sequence(
            [
                ("model", lambda state: {"messages": model.invoke(state["messages"])}),
                ("tools", ToolNode([price, stock])),
            ]
        )
        graph = tracegym.record(graph.add_edge(START, "model").compile(InMemorySaver()))
        graph.invoke(SELL, THREAD)
        graph.invoke(Command(resume="two"), THREAD)
    [run] = stored()
    assert [result.content for result in run.tool_results] == ["tea costs 3", "two"]


def test_a_swarm_may_hand_off_to_a_person_of_any_name(stored):
    ann = test_autogen.speaker(
        "ann", test_autogen.calling("transfer_to_analyst"), "Done.", handoffs=["analyst"]
    )
    team = tracegym.record(Swarm([ann], termination_condition=HandoffTermination("analyst"), max_turns=1))

    async def main():
        await team.run(task="Go")
        assert [run.status for run in stored()] == ["paused"]
        await team.run(task=HandoffMessage(source="analyst", target="ann", content="Yes."))

    asyncio.run(main())
    assert [(run.task.prompt, run.answer, len(run.steps)) for run in stored()] == [("Go", "Done.", 2)]


def test_an_autogen_agent_of_ones_own_resumes_until_it_is_reset(stored):
    class Asking(BaseChatAgent):
        produced_message_types = (HandoffMessage, TextMessage)

        async def on_messages(self, messages, cancellation_token):
            if messages[-1].content == "Yes.":
                return Response(chat_message=TextMessage(source=self.name, content="Done."))
            return Response(chat_message=HandoffMessage(source=self.name, target="user", content="May I?"))

        async def on_reset(self, cancellation_token):
            pass

    async def main():
        agent = tracegym.record(Asking("ann", "Asks first."))
        await agent.run(task="First")
        await agent.on_reset(None)
        for task in ("Second", "Yes.", "Third"):
            await agent.run(task=task)

    asyncio.run(main())
    expected = [("First", "paused"), ("Second", "done"), ("Third", "paused")]
    assert [(run.task.prompt, run.status) for run in stored()] == expected


def test_strands_graphs_that_wait_before_their_first_node(stored):
    def build():
        graph = test_strands.chain(test_strands.speaker("ann", say("A")))
        graph.hooks.add_callback(BeforeNodeCallEvent, lambda event: event.interrupt("approve"))
        return tracegym.record(graph)

    first, second = build(), build()
    [waiting] = first("Go").interrupts
    second("Go")
    first([{"interruptResponse": {"interruptId": waiting.id, "response": "yes"}}])
    assert [(run.status, run.answer) for run in stored()] == [("done", "A"), ("paused", None)]


def test_a_strands_tool_that_interrupts_has_one_result(stored):
    @tool(context=True)
    def sell(tool_context: ToolContext) -> str:
        """Sell it."""
        return tool_context.interrupt("approve")

    agent = tracegym.record(test_strands.speaker("clerk", call("sell"), say("Sold."), tools=[sell]))
    [waiting] = agent("Go").interrupts
    agent([{"interruptResponse": {"interruptId": waiting.id, "response": "yes"}}])
    [run] = stored()
    assert ([result.content for result in run.tool_results], run.answer) == (["yes"], "Sold.")


def test_strands_checkpoints_are_pauses(stored):
    options = {"tools": [tool(price)], "checkpointing": True}
    agent = tracegym.record(test_strands.speaker("clerk", call("price", item="tea"), say("3"), **options))
    result = agent("Tea?")
    while result.stop_reason == "checkpoint":
        assert [run.status for run in stored()] == ["paused"]
        result = agent({"checkpointResume": {"checkpoint": result.checkpoint.to_dict()}})
    [run] = stored()
    assert (run.answer, len(run.steps), len(run.tool_results)) == ("3", 2, 1)


def test_two_interrupts_at_once_are_answered_one_by_one(stored):
    graph = StateGraph(Alert)
    for field in ("host", "verdict"):
        graph.add_node(f"ask_{field}", lambda _, field=field: {field: interrupt(field)})
        graph.add_edge(START, f"ask_{field}")
    graph = tracegym.record(graph.compile(InMemorySaver()))
    for waiting in graph.invoke({"host": "?"}, THREAD)["__interrupt__"]:
        assert [run.status for run in stored()] == ["paused"]
        graph.invoke(Command(resume={waiting.id: "x"}), THREAD)
    assert [(run.status, run.answer) for run in stored()] == [("done", '{"host": "x", "verdict": "x"}')]


def test_a_label_given_during_the_pause_is_judged_by_the_final_answer(url, stored):
    app = Middleware(url)
    with tracegym.episode(task="ticket-42"):
        app.start()
    with tracegym.Store("traces.db") as store:
        store.score("ticket-42", answer="Sold.")
    app.resume(), app.resume()
    assert stored()[0].solved
