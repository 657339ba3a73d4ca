"""Ways of using the frameworks that a recorder could miss, or record wrongly."""

import asyncio
import sqlite3
from contextlib import closing, suppress
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIDetectionError, PIIMiddleware
from langchain_core.callbacks import BaseCallbackHandler, UsageMetadataCallbackHandler
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from strands import tool
from strands.hooks import AfterModelCallEvent, BeforeToolsEvent, HookOrder

import tracegym
from tests.adapters.recording.agents import LANGCHAIN, STRANDS, Verdict, price
from tests.adapters.recording.test_strands import speaker
from tests.recorders.redaction.fakes import ADDRESS, bytes_of
from tests.scripted import call, in_turn, openai_server, say

TEA = {"messages": [("user", "Tea?")]}


@pytest.fixture(scope="module")
def judging():
    with openai_server(lambda _: say('{"label": "safe"}')) as server:
        yield server.url


def around(node):
    return StateGraph(MessagesState).add_node("work", node).add_edge(START, "work").compile()


@pytest.mark.parametrize("kind", ["model", "bound", "fallbacks"])
def test_what_is_made_from_a_recorded_model_is_recorded(kind, judging, stored):
    own, plain = UsageMetadataCallbackHandler(), LANGCHAIN.model(judging)
    plain.callbacks = [own]
    given = {"model": plain, "bound": plain.bind(seed=1), "fallbacks": plain.with_fallbacks([plain])}[kind]
    model = tracegym.record(given)
    made = [
        model.bind_tools([price]),
        model.bind_tools([price]).with_config(callbacks=[BaseCallbackHandler()]).bind(seed=2),
        model.with_structured_output(Verdict),
        model.with_config(tags=["x"]).with_structured_output(Verdict).with_retry(),
        model | StrOutputParser(),
    ]
    for each in made:
        each.invoke("Tea?")
    create_agent(model, [price]).invoke(TEA)
    plain.invoke("Not recorded")
    assert [(run.status, run.task.prompt, len(run.steps)) for run in stored()] == [("done", "Tea?", 1)] * 6
    assert own.usage_metadata["small"]["total_tokens"] == 70


@pytest.mark.parametrize("way", ["config", "none", "with_config", "chain", "async"])
def test_a_call_with_callbacks_of_its_own_is_part_of_the_run(way, judging, stored):
    model, own = LANGCHAIN.model(judging), UsageMetadataCallbackHandler()

    def ask(state):
        caller = {"with_config": model.with_config(callbacks=[own]), "chain": model | StrOutputParser()}
        config = {"with_config": None, "none": {"callbacks": []}}.get(way, {"callbacks": [own]})
        caller.get(way, model).invoke(state["messages"], config)

    async def ask_async(state):
        await model.ainvoke(state["messages"], {"callbacks": [own]})

    asyncio.run(tracegym.record(around(ask_async if way == "async" else ask)).ainvoke(TEA))
    model.invoke("Not recorded", {"callbacks": []})
    [run] = stored()
    assert ([step.agent for step in run.steps], bool(own.usage_metadata)) == (["work"], way != "none")


def test_a_tool_with_callbacks_of_its_own_has_its_result(stored):
    def ask(state):
        StructuredTool.from_function(price).invoke({"item": "tea"}, {"callbacks": [BaseCallbackHandler()]})

    tracegym.record(around(ask)).invoke(TEA)
    assert [each.content for each in stored()[0].tool_results] == ["tea costs 3"]


def owner() -> str:
    """Who owns it."""
    return f"It is {ADDRESS}"


def masking(url, strategy="redact"):
    rule = PIIMiddleware("email", strategy=strategy, apply_to_output=True, apply_to_tool_results=True)
    return LANGCHAIN.agent(url, [owner], middleware=[rule])


@pytest.mark.parametrize("strategy", ["redact", "mask", "hash", "block"])
@pytest.mark.parametrize("within", ["nothing", "node"])
def test_the_store_is_spared_what_the_model_is(strategy, within, stored):
    with openai_server(in_turn(call("owner"), say(f"Ask {ADDRESS}"))) as server:
        inner = masking(server.url, strategy)
        agent = tracegym.record(inner if within == "nothing" else around(lambda state: inner.invoke(state)))
        with suppress(PIIDetectionError):
            agent.invoke({"messages": [("user", ADDRESS)]})
        with suppress(PIIDetectionError):
            agent.invoke({"messages": [("user", f"Hi, {ADDRESS}"), ("user", "Who?")]})
    run, _ = stored()
    assert ADDRESS.encode() not in bytes_of("traces.db")
    if strategy != "block":
        asked, _, told = run.steps[1].messages[1:]
        assert (run.task.prompt, run.tool_results[0].content) == (asked.content, told.content)
        assert [step.finish_reason for step in run.steps] == ["tool_calls", "rejected"]


class Asking(TypedDict, total=False):
    question: str
    reply: str


@pytest.mark.parametrize("node", ["function", "object"])
def test_the_middleware_behind_a_helper_holds_for_a_state_with_fields_of_its_own(node, judging, stored):
    inner = masking(judging)

    def ask(state):
        return {"reply": LANGCHAIN.ask(inner, state["question"])}

    class Node:
        def __call__(self, state):
            return ask(state)

    work = Node() if node == "object" else lambda state: ask(state)
    graph = StateGraph(Asking).add_node("work", work).add_edge(START, "work").compile()
    tracegym.record(graph).invoke({"question": f"Write to {ADDRESS}"})
    assert "Write to [REDACTED_EMAIL]" in stored()[0].answer
    assert ADDRESS.encode() not in bytes_of("traces.db")


@pytest.mark.parametrize(
    "told",
    [
        {"done_reason": "length"},
        {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}},
    ],
    ids=["ollama", "responses"],
)
def test_a_reply_that_was_cut_off_is_known_in_each_providers_words(told, stored):
    cut = FakeMessagesListChatModel(responses=[AIMessage("The verdict i", response_metadata=told)])
    tracegym.record(create_agent(cut, [])).invoke(TEA)
    assert stored()[0].steps[0].finish_reason == "length"


def test_the_middleware_of_an_agent_in_a_tool_holds_for_that_agent_only(stored):
    def consult() -> str:
        """Ask the clerk."""
        return LANGCHAIN.ask(clerk, "Who?")

    with (
        openai_server(in_turn(call("owner"), say("Ada."))) as inner,
        openai_server(in_turn(call("consult"), say("Ada."))) as outer,
    ):
        clerk = masking(inner.url)
        LANGCHAIN.ask(tracegym.record(LANGCHAIN.agent(outer.url, [consult])), ADDRESS)
    [run] = stored()
    assert (run.task.prompt, run.tool_results[0].content) == (ADDRESS, "It is [REDACTED_EMAIL]")


def test_middleware_that_cannot_be_found_is_reported(judging):
    with pytest.warns(tracegym.TracegymWarning, match=r"cannot find the PIIMiddleware\[email\]"):
        tracegym.record(around(lambda state: masking(judging).invoke(state))).invoke(TEA)


@pytest.mark.parametrize("cause", ["invalid name", "cancelled"])
def test_a_strands_call_that_reaches_no_tool_has_its_error(cause, stored):
    def cancel(event: BeforeToolsEvent):
        event.cancel = cause == "cancelled"

    refused = call("price" if cause == "cancelled" else "the price", item="tea")
    replies = [call("unknown"), refused, refused, say("Sorry.")]
    tracegym.record(speaker("clerk", *replies, tools=[tool(price)], hooks=[cancel]))("Tea?")
    [run] = stored()
    told = [each.content for each in run.steps[-1].messages if each.role == "tool"]
    assert [(each.name, each.content, each.is_error) for each in run.tool_results] == [
        (reply.tool_calls[0].name, content, True) for reply, content in zip(replies, told, strict=False)
    ]
    assert len(told) == 3


@pytest.mark.parametrize("order", [HookOrder.DEFAULT, HookOrder.SDK_LAST])
def test_a_draft_that_a_strands_hook_rejects_is_marked(order, stored):
    def check(event: AfterModelCallEvent):
        judge = speaker("judge")
        judge.model = agent.model
        event.retry = str(judge("Is it polite?")).strip() == "No."

    replies = [call("price", item="tea"), say("No."), say("Go away."), say("No."), say("3"), say("Yes.")]
    agent = speaker("clerk", *replies, tools=[tool(price)])
    agent.hooks.add_callback(AfterModelCallEvent, check, order=order)
    tracegym.record(agent)("Tea?")
    [run] = stored()
    assert [step.output for step in run.steps] == replies
    assert [step.finish_reason for step in run.steps] == ["rejected", "stop"] * 2 + ["stop"] * 2


def test_a_reply_that_makes_a_strands_hook_raise_is_rejected(stored):
    def check(event: AfterModelCallEvent):
        if event.stop_response:
            raise ValueError("rude")

    with pytest.raises(Exception, match="rude"):
        tracegym.record(speaker("clerk", say("Go away."), hooks=[check]))("Tea?")
    assert [step.finish_reason for step in stored()[0].steps] == ["rejected"]


def test_a_run_that_meets_a_locked_store_returns_before_the_lock_ends(framework, server, stored):
    agent = tracegym.record(framework.agent(server.url), redact=framework is STRANDS)
    with closing(sqlite3.connect("traces.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        assert asyncio.run(framework.run(agent, "Tea?")) == "Tea costs 3."
    assert [(run.status, len(run.steps), len(run.tool_results)) for run in stored()] == [("done", 2, 2)]


@pytest.mark.parametrize("redact", [False, True])
def test_a_run_keeps_one_copy_of_its_history_in_memory(framework, redact):
    class Memory:
        episode_start = step = tool_result = lambda *_: None

        def episode_end(self, trajectory):
            self.steps = trajectory.steps

    calls = [call("price", id=f"call_{number}", item=f"{number}{ADDRESS}") for number in range(9)]
    with openai_server(in_turn(*calls, say("Done."))) as server:
        framework.ask(tracegym.record(framework.agent(server.url), kept := Memory(), redact=redact), "Tea?")
    copies = {id(message) for step in kept.steps for message in step.messages}
    assert (len(kept.steps), len(copies), len({id(step.tools) for step in kept.steps})) == (10, 20, 1)
