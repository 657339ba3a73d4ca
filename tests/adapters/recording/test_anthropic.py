"""An agent on its framework's Anthropic client is recorded as it is on the OpenAI client."""

import asyncio
import json

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_core.models import UserMessage
from autogen_core.tools import FunctionTool
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from strands.models import ModelCapabilities, ModelInfo
from strands.types.exceptions import MaxTokensReachedException

import tracegym
from tests.adapters.recording.agents import CALLS, LANGCHAIN, STRANDS, Verdict, price
from tests.adapters.recording.messages_api import ANTHROPIC, MODEL, anthropic_server
from tests.scripted import call, in_turn, openai_server, say

streaming = pytest.mark.parametrize("stream", [False, True])
ANSWER, SAFE = say("Tea costs 3."), call("Verdict", label="safe")
FORCED = {"type": "function", "function": {"name": "price"}}


def normal(run):
    steps = [step.model_dump(exclude={"model", "started_at", "seconds"}) for step in run.steps]
    results = sorted((each.model_dump(exclude={"seconds"}) for each in run.tool_results), key=str)
    return {"task": run.task, "status": run.status, "answer": run.answer, "steps": steps, "results": results}


@pytest.fixture
def on_both(stored):
    """Runs `use(framework, url)` on each client, and returns the two trajectories."""

    def run(framework, replies, use):
        with openai_server(in_turn(*replies)) as server:
            use(framework, server.url)
        with anthropic_server(*replies) as server:
            use(ANTHROPIC[framework.name], server.url)
        return *stored(), server.bodies

    return run


@streaming
def test_parallel_calls_of_which_one_fails(framework, stream, on_both):
    def use(framework, url):
        agent = framework.agent(url, stream=stream)
        if framework.name == "autogen" and url.endswith("/v1") and stream:
            agent._model_client._create_args["stream_options"] = {"include_usage": True}
        framework.ask(tracegym.record(agent), "Tea?")

    usual, run, bodies = on_both(framework, [CALLS, ANSWER], use)
    assert bool(bodies[0].get("stream")) == (stream or framework is STRANDS)
    assert normal(run) == normal(usual) and run.answer == ANSWER.content
    assert [(step.model, step.finish_reason, step.usage.prompt_tokens) for step in run.steps] == [
        (MODEL, "tool_calls", 7),
        (MODEL, "stop", 7),
    ]
    assert [message.role for message in run.steps[1].messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
    ]
    assert {result.name: result.is_error for result in run.tool_results} == {"price": False, "stock": True}


@streaming
def test_thinking_is_reasoning(framework, stream, stored):
    replies = [reply.model_copy(update={"reasoning": "Let me see."}) for reply in (CALLS, ANSWER)]
    with anthropic_server(*replies) as server:
        framework = ANTHROPIC[framework.name]
        framework.ask(tracegym.record(framework.agent(server.url, stream=stream)), "Tea?")
    [run] = stored()
    assert ([step.output for step in run.steps], run.answer) == (replies, ANSWER.content)
    sent, seen = server.bodies[1]["messages"][1]["content"], run.steps[1].messages[2]
    assert [seen.content or "", seen.reasoning or ""] == [
        "".join(block.get(kind, "") for block in sent) for kind in ("text", "thinking")
    ]
    assert seen.attachments == []


@pytest.mark.parametrize(
    ("reason", "expected"),
    [("max_tokens", "length"), ("stop_sequence", "stop"), ("refusal", "content_filter")],
)
@streaming
def test_finish_reasons(framework, stream, reason, expected, stored):
    with anthropic_server(ANSWER, stop_reason=reason) as server:
        framework = ANTHROPIC[framework.name]
        agent = tracegym.record(framework.agent(server.url, stream=stream))
        if (framework.name, reason) == ("strands", "max_tokens"):
            with pytest.raises(MaxTokensReachedException):
                framework.ask(agent, "Tea?")
        else:
            framework.ask(agent, "Tea?")
    assert [step.finish_reason for step in stored()[0].steps] == [expected]


@streaming
def test_langchain_structured_output_by_a_tool(stream, on_both):
    def use(framework, url):
        framework.ask(
            tracegym.record(framework.agent(url, stream=stream, response_format=ToolStrategy(Verdict))), "Go"
        )

    usual, run, _ = on_both(LANGCHAIN, [SAFE], use)
    assert normal(run) == normal(usual)
    assert (run.steps[0].tool_choice, run.answer) == ("required", '{"label":"safe"}')


@pytest.mark.parametrize("in_an_agent", [False, True])
def test_langchain_structured_output_by_the_provider(in_an_agent, on_both):
    def use(framework, url):
        if in_an_agent:
            framework.ask(
                tracegym.record(framework.agent(url, (), response_format=ProviderStrategy(Verdict))), "Go"
            )
        else:
            tracegym.record(
                framework.model(url).with_structured_output(Verdict, method="json_schema")
            ).invoke("Go")

    usual, run, [body] = on_both(LANGCHAIN, [say('{"label": "safe"}')], use)
    assert run.answer == usual.answer == '{"label":"safe"}'
    wanted, sent = run.steps[0].response_format, body["output_config"]["format"]["schema"]
    assert (wanted["type"], wanted["json_schema"]["name"]) == ("json_schema", "Verdict")
    assert wanted["json_schema"]["schema"]["properties"] == sent["properties"]


def test_strands_structured_output(on_both):
    def use(framework, url):
        tracegym.record(framework.agent(url))("Go", structured_output_model=Verdict)

    usual, run, _ = on_both(STRANDS, [SAFE], use)
    assert normal(run) == normal(usual)
    assert run.answer == '{"label":"safe"}'


def test_strands_asks_again_with_a_forced_tool(on_both):
    def use(framework, url):
        # No other tools: Strands withholds them from the OpenAI client on the second try.
        tracegym.record(framework.agent(url, ()))("Go", structured_output_model=Verdict)

    usual, run, bodies = on_both(STRANDS, [say("It is safe."), SAFE], use)
    assert normal(run) == normal(usual)
    assert (bodies[1]["tool_choice"]["name"], "output_config" in bodies[1]) == ("Verdict", False)
    assert (run.steps[1].tool_choice["function"]["name"], run.steps[1].response_format) == ("Verdict", None)


def test_strands_asks_a_model_that_cannot_be_forced_with_a_schema(stored):
    with anthropic_server(say("It is safe."), say('{"label": "safe"}')) as server:
        agent = ANTHROPIC["strands"].agent(server.url)
        agent.model.update_config(
            model_info=ModelInfo(capabilities=ModelCapabilities(forced_tool_choice=False))
        )
        tracegym.record(agent)("Go", structured_output_model=Verdict)
    [run] = stored()
    sent = server.bodies[1]
    assert (run.steps[1].tool_choice, sent["tool_choice"]) == ("none", {"type": "none"})
    schema = run.steps[1].response_format["json_schema"]["schema"]
    assert schema["properties"] == sent["output_config"]["format"]["schema"]["properties"]
    assert json.loads(run.answer) == {"label": "safe"}


def test_a_forced_tool_and_stop_sequences(stored):
    class Forcing(AssistantAgent):
        async def on_messages(self, messages, cancellation_token):
            tool, asked = FunctionTool(price, "The price."), [UserMessage(content="Tea?", source="user")]
            extra = {"stop_sequences": ["END"]}
            await self._model_client.create(asked, tools=[tool], tool_choice=tool, extra_create_args=extra)

    replies = [call("price", item="tea")] * 3
    with anthropic_server(*replies, ANSWER) as server:
        model = ANTHROPIC["langchain"].model(server.url, stop_sequences=["END"])
        tracegym.record(model.bind_tools([price], tool_choice="price")).invoke("Tea?")
        asyncio.run(
            tracegym.record(Forcing("clerk", ANTHROPIC["autogen"].model(server.url))).on_messages([], None)
        )
        agent = ANTHROPIC["strands"].agent(server.url)
        forced = {"type": "tool", "name": "price"}
        agent.model = ANTHROPIC["strands"].model(server.url, tool_choice=forced, stop_sequences=["END"])
        tracegym.record(agent)("Tea?")
    assert [body["tool_choice"] for body in server.bodies[:3]] == [forced] * 3
    assert [(run.steps[0].tool_choice, run.steps[0].sampling.stop) for run in stored()] == [
        (FORCED, ["END"])
    ] * 3
