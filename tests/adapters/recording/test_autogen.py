"""Recording AutoGen agents and teams."""

import asyncio
import copy

import pytest
from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
from autogen_agentchat.conditions import HandoffTermination
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_agentchat.tools import AgentTool
from autogen_core import CancellationToken, FunctionCall, SingleThreadedAgentRuntime
from autogen_core.models import CreateResult, RequestUsage
from autogen_ext.models.cache import ChatCompletionCache
from autogen_ext.models.replay import ReplayChatCompletionClient

import tracegym
from tests.adapters.recording.agents import AUTOGEN, CALLS, MODEL_INFO, assert_steps_are_what_was_sent, price
from tests.scripted import call, in_turn, openai_server, say


def speaker(name, *replies, **options):
    """An agent on a client that is not OpenAI's."""
    return AssistantAgent(name, ReplayChatCompletionClient(replies, MODEL_INFO), **options)


def calling(name, arguments="{}"):
    content = [FunctionCall(id="a", name=name, arguments=arguments)]
    return CreateResult(
        finish_reason="function_calls", content=content, usage=RequestUsage(7, 3), cached=False
    )


def said(run):
    return [(step.agent, step.output.content) for step in run.steps]


def test_tool_schemas_are_recorded_when_the_client_streams(server, stored):
    AUTOGEN.ask(tracegym.record(AUTOGEN.agent(server.url, stream=True)), "Tea?")
    assert server.bodies[0]["stream"] and len(server.bodies[0]["tools"]) == 2
    assert [step.tools for step in stored()[0].steps] == [body["tools"] for body in server.bodies]


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_client_is_recorded(stream, stored):
    options = {"tools": [price], "reflect_on_tool_use": True, "model_client_stream": stream}
    agent = speaker("clerk", calling("price", '{"item": "tea"}'), "It is 3.", system_message="Hi.", **options)
    AUTOGEN.ask(tracegym.record(agent), "Tea?")
    [run] = stored()
    first, second = run.steps
    assert (first.model, first.tools[0]["function"]["name"]) == ("ReplayChatCompletionClient", "price")
    assert first.output.tool_calls == CALLS.tool_calls[:1]
    assert [(each.role, each.content) for each in second.messages] == [
        ("system", "Hi."),
        ("user", "Tea?"),
        ("assistant", None),
        ("tool", "tea costs 3"),
    ]
    assert (run.answer, second.tools, len(run.tool_results)) == ("It is 3.", [], 1)


def test_a_team_is_one_trajectory_in_which_each_member_has_its_own_history(server, stored):
    members = [AUTOGEN.agent(server.url, name=name) for name in ("first", "second")]
    tracegym.record(members[0])
    AUTOGEN.ask(tracegym.record(RoundRobinGroupChat(members, max_turns=2)), "Tea?")
    [run] = stored()
    assert_steps_are_what_was_sent(run, server.bodies)
    assert [step.agent for step in run.steps] == ["first", "first", "second", "second"]
    assert [result.agent for result in run.tool_results] == ["first", "first", "second", "second"]
    assert (run.task.prompt, run.answer, run.status) == ("Tea?", "Tea costs 3.", "done")


def test_selector_calls_are_steps_even_if_the_team_ran_before(stored):
    members = [speaker("ann", "A"), speaker("bob", "B")]
    selector = ReplayChatCompletionClient(["bob", "ann"])
    team = SelectorGroupChat(members, selector, name="desk", max_turns=1, allow_repeated_speaker=True)

    async def main():
        await team.run(task="Before")
        await tracegym.record(team).run(task="After")

    asyncio.run(main())
    [run] = stored()
    assert said(run) == [("desk", "ann"), ("ann", "A")]


def test_a_swarm_that_hands_off_to_the_user_is_paused(stored):
    ann = speaker("ann", calling("transfer_to_bob"), handoffs=["bob"])
    bob = speaker("bob", calling("transfer_to_user"), handoffs=["user"])
    AUTOGEN.ask(tracegym.record(Swarm([ann, bob], termination_condition=HandoffTermination("user"))), "Go")
    [run] = stored()
    assert (run.status, [step.agent for step in run.steps]) == ("paused", ["ann", "bob"])
    assert [result.name for result in run.tool_results] == ["transfer_to_bob", "transfer_to_user"]


def test_nested_teams_and_agents_as_tools_are_part_of_the_run(stored):
    helper = speaker("helper", calling("price", '{"item": "tea"}'), tools=[price])
    inner = RoundRobinGroupChat(
        [speaker("ann", calling("helper", '{"task": "Tea?"}'), tools=[AgentTool(helper)])], max_turns=1
    )
    society = SocietyOfMindAgent(
        "mind",
        RoundRobinGroupChat([speaker("bob", "B")], max_turns=1),
        ReplayChatCompletionClient(["Summary"]),
    )
    AUTOGEN.ask(tracegym.record(RoundRobinGroupChat([inner, society], max_turns=2)), "Go")
    [run] = stored()
    assert [step.agent for step in run.steps] == ["ann", "helper", "bob", "mind"]
    assert [(result.agent, result.name) for result in run.tool_results] == [
        ("helper", "price"),
        ("ann", "helper"),
    ]
    assert run.answer == "Summary"


def test_an_agent_that_an_async_tool_refers_to_is_part_of_the_run(stored):
    helper = speaker("helper", "H", "Alone")

    async def consult() -> str:
        """Ask the helper."""
        return await AUTOGEN.run(helper, "Help")

    AUTOGEN.ask(tracegym.record(speaker("boss", calling("consult"), tools=[consult])), "Go")
    assert AUTOGEN.ask(helper, "Not recorded") == "Alone"
    assert [said(run) for run in stored()] == [[("boss", None), ("helper", "H")]]


def test_a_team_on_the_users_own_runtime_is_recorded(stored):
    async def main():
        runtime = SingleThreadedAgentRuntime()
        runtime.start()
        team = RoundRobinGroupChat([speaker("ann", "A"), speaker("bob", "B")], max_turns=2, runtime=runtime)
        await tracegym.record(team).run(task="Go")
        await runtime.stop()

    asyncio.run(main())
    assert [said(run) for run in stored()] == [[("ann", "A"), ("bob", "B")]]


def test_a_team_whose_member_fails_is_an_agent_error(stored):
    team = tracegym.record(RoundRobinGroupChat([speaker("ann", "A"), speaker("bob")], max_turns=2))
    with pytest.raises(RuntimeError, match="No more mock responses"):
        AUTOGEN.ask(team, "Go")
    assert [(run.status, said(run)) for run in stored()] == [("agent_error", [("ann", "A")])]


def test_a_team_stopped_by_its_token_is_interrupted(stored):
    async def main():
        token = CancellationToken()
        team = tracegym.record(RoundRobinGroupChat([speaker("ann", "A", "B", "C")], max_turns=3))
        async for message in team.run_stream(task="Go", cancellation_token=token):
            if message.source == "ann":
                token.cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    [run] = stored()
    assert (run.status, said(run)[0]) == ("interrupted", ("ann", "A"))


def test_on_messages_is_a_run(stored):
    agent = tracegym.record(speaker("ann", "A"))
    asyncio.run(agent.on_messages([TextMessage(content="Go", source="user")], CancellationToken()))
    assert [(run.task.prompt, run.status, run.answer) for run in stored()] == [("Go", "done", "A")]


def test_a_shared_client_records_only_the_recorded_agent(stored):
    client = ReplayChatCompletionClient(["A", "B", "C"])
    ann, bob = tracegym.record(AssistantAgent("ann", client)), AssistantAgent("bob", client)
    assert [AUTOGEN.ask(each, "Go") for each in (ann, bob, ann)] == ["A", "B", "C"]
    assert [said(run) for run in stored()] == [[("ann", "A")], [("ann", "C")]]


def test_a_client_inside_a_cache_gives_one_step(server, stored):
    client = AUTOGEN.model(server.url)
    tracegym.record(AssistantAgent("direct", client))
    AUTOGEN.ask(tracegym.record(AssistantAgent("cached", ChatCompletionCache(client), tools=[price])), "Tea?")
    assert_steps_are_what_was_sent(stored()[0], server.bodies)


def test_components_and_state_are_saved_as_before():
    async def saved(team):
        await team.run(task="Go")
        state = await team.save_state()
        await team.load_state(state)
        return team.dump_component(), state["agent_states"]["ann"]["agent_state"]

    with openai_server(in_turn(say("A"), call("unused"))) as server:
        plain, recorded = (
            RoundRobinGroupChat([AUTOGEN.agent(server.url, (), "ann")], max_turns=1) for _ in "12"
        )
        assert asyncio.run(saved(plain)) == asyncio.run(saved(tracegym.record(recorded)))


def test_a_deep_copy_runs_itself_and_is_recorded(stored):
    agent = tracegym.record(speaker("ann", "A", "B"))
    assert [AUTOGEN.ask(each, "Go") for each in (copy.deepcopy(agent), agent)] == ["A", "A"]
    assert [said(run) for run in stored()] == [[("ann", "A")], [("ann", "A")]]
