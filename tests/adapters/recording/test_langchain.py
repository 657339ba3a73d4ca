"""Recording LangChain agents and LangGraph graphs."""

import asyncio
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langgraph.graph import START, MessagesState, StateGraph

import tracegym
from tests.adapters.recording.agents import CALLS, LANGCHAIN, Verdict, assert_steps_are_what_was_sent, price
from tests.scripted import call, in_turn, openai_server, say
from tracegym.adapters.langchain import pauses, recording

TEA = {"messages": [("user", "Tea?")]}


@pytest.fixture(autouse=True)
def nothing_is_left_in_memory():
    yield
    assert not recording._spans and not pauses._halting


def around(node, state=MessagesState, **options):
    return StateGraph(state).add_node("work", node).add_edge(START, "work").compile(**options)


@pytest.mark.parametrize("parent_recorded", [False, True])
def test_a_subgraph_is_recorded_once(parent_recorded, server, stored):
    parent = around(tracegym.record(LANGCHAIN.agent(server.url)))
    (tracegym.record(parent) if parent_recorded else parent).invoke(TEA)
    [run] = stored()
    assert (run.status, run.task.prompt, run.answer, len(run.tool_results)) == (
        "done",
        "Tea?",
        "Tea costs 3.",
        2,
    )
    assert_steps_are_what_was_sent(run, server.bodies)


def test_an_unrecorded_agent_inside_a_tool_is_part_of_the_run(server, stored):
    clerk = LANGCHAIN.agent(server.url)

    def consult() -> str:
        """Ask the clerk."""
        return LANGCHAIN.ask(clerk, "Tea?")

    with openai_server(in_turn(call("consult", id="b"), say("3"))) as outer:
        tracegym.record(LANGCHAIN.agent(outer.url, tools=[consult], name="boss")).invoke(TEA)
    [run] = stored()
    assert [step.agent for step in run.steps] == ["boss", "clerk", "clerk", "boss"]
    assert sorted(result.name for result in run.tool_results) == ["consult", "price", "stock"]


def test_a_batch_is_a_trajectory_for_each_input(server, stored):
    agent = tracegym.record(LANGCHAIN.agent(server.url))
    agent.batch([{"messages": [("user", prompt)]} for prompt in "AB"])
    asyncio.run(agent.abatch([{"messages": [{"role": "user", "content": prompt}]} for prompt in "CD"]))
    seen = {run.task.prompt: [step.messages[1].content for step in run.steps] for run in stored()}
    assert seen == {prompt: [prompt, prompt] for prompt in "ABCD"}


def test_sync_and_event_streams_are_recorded(server, stored):
    agent = tracegym.record(LANGCHAIN.agent(server.url))

    async def events():
        return [event async for event in agent.astream_events(TEA)]

    assert list(agent.stream(TEA, stream_mode="messages")) and asyncio.run(events())
    for _ in agent.stream(TEA):
        break
    assert [(run.status, len(run.steps)) for run in stored()] == [
        ("done", 2),
        ("done", 2),
        ("interrupted", 1),
    ]


def test_the_users_callbacks_and_ours_both_run(server, stored):
    bound, passed = UsageMetadataCallbackHandler(), UsageMetadataCallbackHandler()
    agent = tracegym.record(LANGCHAIN.agent(server.url).with_config(callbacks=[bound]))
    agent.invoke(TEA, {"callbacks": [passed]})
    assert [each.usage_metadata["small"]["total_tokens"] for each in (bound, passed)] == [20, 20]
    assert len(stored()[0].steps) == 2


def test_a_chain_is_recorded_and_keeps_the_callbacks_it_inherits(server, stored):
    chain = tracegym.record(ChatPromptTemplate([("user", "Price of {item}?")]) | LANGCHAIN.model(server.url))
    usage = UsageMetadataCallbackHandler()
    around(lambda _: {"messages": chain.invoke({"item": "tea"})}).invoke(TEA, {"callbacks": [usage]})
    [run] = stored()
    assert (run.task.input, run.answer) == ({"item": "tea"}, "Checking.")
    assert usage.usage_metadata["small"]["total_tokens"] == 10


def test_a_graph_with_its_own_state_has_a_structured_task(server, stored):
    class State(TypedDict):
        item: str
        note: str

    model = LANGCHAIN.model(server.url)
    tracegym.record(around(lambda state: {"note": model.invoke(state["item"]).content}, State)).invoke(
        {"item": "tea"}
    )
    [run] = stored()
    assert (run.task.input, run.steps[0].agent) == ({"item": "tea"}, "work")
    assert run.answer == '{"item": "tea", "note": "Checking."}'


def test_a_tool_error_that_ends_the_run_is_a_result(stored):
    with (
        openai_server(in_turn(call("stock", item="tea"))) as server,
        pytest.raises(ValueError, match="closed"),
    ):
        tracegym.record(LANGCHAIN.agent(server.url, middleware=[])).invoke(TEA)
    [run] = stored()
    assert (run.status, run.error) == ("agent_error", "ValueError: the warehouse is closed")
    assert [(r.call_id, r.content, r.is_error) for r in run.tool_results] == [("call_1", run.error, True)]


def test_both_kinds_of_provider_structured_output_are_steps(stored):
    with openai_server(lambda _: say('{"label": "safe"}')) as server:
        agent = LANGCHAIN.agent(server.url, tools=(), response_format=ProviderStrategy(Verdict))
        model = LANGCHAIN.model(server.url).with_structured_output(Verdict)
        with tracegym.episode():
            tracegym.record(agent).invoke(TEA)
            assert tracegym.record(model).invoke("Safe?") == Verdict(label="safe")
    [run] = stored()
    assert_steps_are_what_was_sent(run, server.bodies)
    assert [step.response_format["json_schema"]["name"] for step in run.steps] == ["Verdict", "Verdict"]


def test_a_model_of_another_provider_is_recorded(stored):
    class Blocks(BaseChatModel):
        """Speaks in content blocks, as Anthropic's models do."""

        _llm_type = property(lambda _: "blocks")

        def bind_tools(self, tools, **_):
            specs = [{"name": t.name, "description": t.description, "input_schema": t.args} for t in tools]
            return self.bind(tools=specs, tool_choice={"type": "auto"}, top_k=5, stop_sequences=["END"])

        def _generate(self, messages, stop=None, run_manager=None, **_):
            use = {"id": "a", "name": "price"}
            content = [
                {"type": "thinking", "thinking": "Hmm.", "signature": "s"},
                {"type": "text", "text": "Checking."},
                {"type": "tool_use", **use, "input": {"item": "tea"}},
            ]
            told = {"model_provider": "anthropic", "stop_reason": "tool_use"}
            asking = AIMessage(content, tool_calls=[{**use, "args": {"item": "tea"}}], response_metadata=told)
            return ChatResult(
                generations=[ChatGeneration(message=asking if len(messages) == 1 else AIMessage("3"))]
            )

    tracegym.record(create_agent(Blocks(), [price])).invoke(TEA)
    [run] = stored()
    first, second = run.steps
    assert first.output == CALLS.model_copy(update={"tool_calls": CALLS.tool_calls[:1], "reasoning": "Hmm."})
    assert second.messages[1] == first.output
    assert (first.model, first.tool_choice, first.finish_reason, first.usage) == (
        "blocks",
        "auto",
        "tool_calls",
        None,
    )
    assert (first.sampling.top_k, first.sampling.stop) == (5, ["END"])
    assert first.tools[0]["function"]["name"] == "price"


def test_a_graph_that_is_not_compiled_is_bad_input():
    with pytest.raises(tracegym.InputError, match=r"compile\(\)"):
        tracegym.record(StateGraph(MessagesState))
