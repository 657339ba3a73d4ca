"""A tool that did not come from `ctx.tools` does not fire, and what a framework needs still passes."""

import json
from types import SimpleNamespace

import pytest
import strands
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import Handoff
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat, Swarm
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.tools import FunctionTool
from langchain.agents.middleware import wrap_model_call
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from pydantic import BaseModel
from strands import multiagent

import tracegym
from tests.rollouts.apps import (
    Desk,
    blocks,
    build,
    by_prompt,
    calls,
    each_framework,
    episode,
    native,
    result,
    sources,
    told,
)
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym import TracegymWarning

BLOCKED = "Error: refund is not available."
REFUND = in_turn(call("refund", order=1), say("done"))


class Verdict(BaseModel):
    """The final answer."""

    label: str


def unwrapped(framework, desk, **options):
    def run(ctx):
        tools = [*ctx.tools(framework), native(framework, desk.refund)]
        return build(framework, ctx.model(framework), tools, **options)

    return run


@pytest.mark.parametrize(
    ("framework", "options"),
    [("langchain", {}), ("autogen", {}), ("autogen", {"model_client_stream": True}), ("strands", {})],
)
def test_a_blocked_call_gets_an_error_and_every_later_request_holds_it(framework, options):
    desk, refund = Desk(), ("refund", {"order": 1})
    script = in_turn(
        calls(refund),
        calls(("status", {"order": 1}), refund, ("status", {"order": 2})),
        calls(("status", {"order": 1})),
        calls(refund),
        calls(("status", {"order": 3})),
        say("done"),
    )
    with pytest.warns(TracegymWarning, match="refund, which did not come from ctx.tools"):
        run = episode(desk, script, unwrapped(framework, desk, **options))
    assert (run.solved, desk.fired) == (True, {})
    late = "order {} is late".format
    assert told(run.steps[-1]) == [BLOCKED, late(1), BLOCKED, late(2), late(1), BLOCKED, late(3)]
    for step, following in zip(run.steps, run.steps[1:], strict=False):
        assert following.messages[: len(step.messages)] == step.messages
        assert following.messages[len(step.messages)].tool_calls == step.output.tool_calls
    assert sources(run).count(("refund", "blocked")) == 3
    assert "tracegym" not in json.dumps([step.tools for step in run.steps])


@blocks
def test_a_blocked_turn_stays_in_a_trimmed_history_and_out_of_another_conversation():
    desk = Desk()

    def script(request):
        last = request.messages[-1].content
        return call("refund", order=1) if last == "Pay." else say("Sorry.")

    def run(ctx):
        model = ctx.model("langchain").bind_tools([desk.refund])
        model.invoke([("user", "Hello."), ("assistant", "Hello."), ("user", "Pay.")])
        model.invoke([("user", "Pay."), ("assistant", "Sorry."), ("user", "Why?")])
        return model.invoke([("user", "Sing."), ("assistant", "Sorry."), ("user", "Why?")])

    assert [told(step) for step in episode(desk, script, run).steps] == [[], [BLOCKED], [BLOCKED], []]


@each_framework
def test_a_live_tool_runs_and_is_recorded(framework):
    desk = Desk()
    run = episode(desk, REFUND, unwrapped(framework, desk), live_tools="refund, status")
    assert desk.fired == {"refund": 1}
    assert [(each.content, each.source) for each in run.tool_results] == [("refunded 1", "live")]


@blocks
@each_framework
def test_a_kept_role_is_guarded_too(framework):
    desk = Desk()
    with pytest.warns(TracegymWarning, match="never called --model"):
        run = episode(desk, None, unwrapped(framework, desk), keep={"main": ScriptedModel(REFUND)})
    assert (run.solved, desk.fired, sources(run)) == (True, {}, [("refund", "blocked")])


@blocks
def test_a_model_that_never_gives_up_meets_the_turn_limit():
    desk = Desk()
    run = episode(desk, lambda _: call("refund", order=1), unwrapped("langchain", desk), max_turns=4)
    assert (run.status, len(run.steps), desk.fired) == ("truncated", 4, {})


@blocks
def test_a_hand_written_loop_never_sees_the_call():
    desk = Desk()

    def run(ctx):
        model, history = ctx.model("langchain").bind_tools([desk.refund]), [HumanMessage(ctx.task.prompt)]
        while (reply := model.invoke(history)).tool_calls:
            history += [
                reply,
                *(ToolMessage(desk.refund(**c["args"]), tool_call_id=c["id"]) for c in reply.tool_calls),
            ]
        return reply

    assert (episode(desk, REFUND, run).solved, desk.fired) == (True, {})


def test_a_tool_that_the_agent_holds_but_did_not_offer_is_blocked():
    desk = Desk()
    hide = wrap_model_call(lambda request, handler: handler(request.override(tools=[])))

    def run(ctx):
        agent = build("langchain", ctx.model("langchain"), [desk.refund], middleware=[hide])
        return agent.invoke({"messages": [("user", "Go.")]})

    run = episode(desk, REFUND, run)
    assert (told(run.steps[1]), desk.fired) == (["Error: there is no tool named refund."], {})


@blocks
@each_framework
def test_wrapping_a_tool_for_one_agent_does_not_free_it_for_another(framework):
    desk = Desk(result("refund", "as recorded", order=1))

    async def run(ctx):
        tool, adapter = native(framework, desk.refund), tracegym.core.specs.open_adapter(framework)
        careful = build(framework, ctx.model(framework), ctx.tools(framework, own=[tool]))
        await adapter.run(careful, "First.")
        return build(framework, ctx.model(framework), [tool])

    run = episode(desk, REFUND, run)
    assert (desk.fired, sources(run)) == ({}, [("refund", "recorded"), ("refund", "blocked")])
    assert run.steps[0].tools[-1] == run.steps[2].tools[-1]


@blocks
@pytest.mark.parametrize("framework", ["langchain", "autogen", "strands"])
def test_a_writing_tool_that_looks_like_a_handoff_or_a_sub_agent_is_blocked(framework):
    fired = []

    def transfer_to_savings() -> str:
        """Handoff to savings."""
        return fired.append(1)

    def handoff_to_agent(agent_name: str, message: str) -> str:
        """Transfer control to another agent in the swarm for specialized help."""
        return fired.append(1)

    def helper(task: str) -> str:
        """An agent."""
        return fired.append(1)

    def run(ctx):
        tools = [native(framework, each) for each in (transfer_to_savings, handoff_to_agent, helper)]
        if framework == "autogen":
            tools = [FunctionTool(each, each.__doc__, strict=True) for each in tools]
        return build(framework, ctx.model(framework), tools)

    handoff = ("handoff_to_agent", {"agent_name": "a", "message": "."})
    script = in_turn(calls(("transfer_to_savings", {}), handoff, ("helper", {"task": "."})), say("done"))
    run = episode(Desk(), script, run)
    assert (fired, [source for _, source in sources(run)]) == ([], ["blocked"] * 3)


@pytest.mark.usefixtures("no_warning")
@pytest.mark.parametrize("way", ["tool strategy", "with_structured_output", "strands"])
def test_structured_output_passes(way):
    def run(ctx):
        if way == "strands":
            return build(way, ctx.model(way), structured_output_model=Verdict)
        if way == "tool strategy":
            return build("langchain", ctx.model("langchain"), response_format=ToolStrategy(Verdict))
        return ctx.model("langchain").with_structured_output(Verdict, method="function_calling").invoke("Go.")

    assert episode(Desk(), in_turn(call("Verdict", label="fine")), run).answer == '{"label":"fine"}'


@pytest.mark.usefixtures("no_warning")
@pytest.mark.parametrize("framework", ["autogen", "strands"])
def test_handoffs_pass(framework):
    def run(ctx):
        second = build(framework, ctx.model(framework, role="second"), name="b", prompt="b")
        if framework == "strands":
            return multiagent.Swarm([build(framework, ctx.model(framework), name="a", prompt="a"), second])
        handoffs = [Handoff(target="b", name="escalate")]
        first = build(framework, ctx.model(framework), name="a", prompt="a", handoffs=handoffs)
        return Swarm([first, second], termination_condition=TextMentionTermination("done"))

    over = (
        call("escalate") if framework == "autogen" else call("handoff_to_agent", agent_name="b", message=".")
    )
    run = episode(Desk(), by_prompt(a=in_turn(over, say("Over.")), b=lambda _: say("done")), run)
    assert (run.solved, run.steps[-1].agent, sources(run)) == (True, "second", [])


def as_function(framework, sub):
    def helper(task: str) -> str:
        """Ask the helper."""
        return sub.invoke({"messages": [HumanMessage(task)]})["messages"][-1].content

    @strands.tool(name="helper")
    def strands_helper(task: str) -> str:
        """Ask the helper."""
        return str(sub(task))

    async def autogen_helper(task: str) -> str:
        return (await sub.run(task=task)).messages[-1].content

    made = {"langchain": helper, "strands": strands_helper}
    return made.get(framework) or FunctionTool(autogen_helper, "Ask the helper.", name="helper")


def as_team(_, sub):
    return TeamTool(RoundRobinGroupChat([sub], max_turns=1), name="helper", description="A team.")


WAYS = [
    ("langchain", as_function),
    ("autogen", as_function),
    ("autogen", lambda _, sub: AgentTool(sub)),
    ("autogen", as_team),
    ("strands", as_function),
    ("strands", lambda _, sub: sub),
]
DELEGATE = in_turn(calls(("helper", {"task": "Go.", "input": "Go."}), ("status", {"order": 9})), say("done"))


@blocks
@pytest.mark.parametrize(("framework", "as_tool"), WAYS)
def test_a_sub_agent_on_the_episodes_model_passes_and_is_guarded_itself(framework, as_tool):
    desk = Desk()

    def run(ctx):
        tools = [*ctx.tools(framework), native(framework, desk.refund)]
        sub = build(framework, ctx.model(framework, role="helper"), tools, name="helper", prompt="sub")
        return build(
            framework, ctx.model(framework), [as_tool(framework, sub), *ctx.tools(framework)], prompt="top"
        )

    sub = in_turn(calls(("refund", {"order": 1}), ("status", {"order": 1})), say("helped"))
    run = episode(desk, by_prompt(top=DELEGATE, sub=sub), run)
    assert ([step.agent for step in run.steps], desk.fired) == (["main", "helper", "helper", "main"], {})
    assert "helped" in told(run.steps[-1])[0]
    assert sorted((each.agent, each.call_id, each.source) for each in run.tool_results) == [
        ("helper", "c0", "blocked"),
        ("helper", "c1", "live"),
        ("main", "c1", "live"),
    ]


@blocks
@pytest.mark.parametrize(("framework", "as_tool"), WAYS)
def test_a_sub_agent_on_another_model_is_blocked(framework, as_tool):
    desk, other = Desk(), ScriptedModel(REFUND)

    def run(ctx):
        sub = build(
            framework, tracegym.load(other, framework), [native(framework, desk.refund)], name="helper"
        )
        return build(framework, ctx.model(framework), [as_tool(framework, sub), *ctx.tools(framework)])

    assert ("helper", "blocked") in sources(episode(desk, DELEGATE, run))
    assert (other.requests, desk.fired) == ([], {})


@blocks
@each_framework
@pytest.mark.parametrize("declared", [False, True])
def test_a_tool_that_does_more_than_delegate_passes_only_if_it_is_declared(framework, declared):
    sent = []

    def run(ctx):
        writer = ctx.model("langchain", role="writer")

        def helper(task: str) -> str:
            """Draft a mail, and send it."""
            sent.append(writer.invoke([("system", "sub"), ("user", task)]).content)
            return "sent"

        tool = native(framework, helper)
        tools = ctx.tools(framework, agents=[tool]) if declared else [*ctx.tools(framework), tool]
        return build(framework, ctx.model(framework), tools, prompt="top")

    assert episode(Desk(), by_prompt(top=DELEGATE, sub=lambda _: say("Hello")), run).solved
    assert sent == ["Hello"] * declared


def test_a_strands_tool_may_build_its_sub_agent_on_the_current_context():
    @strands.tool
    def helper(task: str) -> str:
        """Ask the helper."""
        model = tracegym.current().model("strands", role="helper")
        return str(strands.Agent(model, system_prompt="sub", callback_handler=None)(task))

    def run(ctx):
        return build("strands", ctx.model("strands"), [helper, *ctx.tools("strands")], prompt="top")

    run = episode(Desk(), by_prompt(top=DELEGATE, sub=lambda _: say("helped")), run)
    assert told(run.steps[-1])[0].strip() == "helped"


@blocks
def test_the_parallel_nodes_of_a_strands_graph_are_each_judged_by_their_own_tools():
    desk = Desk(result("refund", "as recorded", order=1))

    def run(ctx):
        graph, tool = multiagent.GraphBuilder(), strands.tool(desk.refund)
        for role, tools in {"a": [tool], "b": ctx.tools("strands", own=[tool])}.items():
            graph.add_node(build("strands", ctx.model("strands", role=role), tools, name=role), role)
        graph.set_max_node_executions(4)
        return graph.build()

    run = episode(desk, REFUND, run)
    assert ({each.agent: each.source for each in run.tool_results}, desk.fired) == (
        {"a": "blocked", "b": "recorded"},
        {},
    )


@blocks
def test_a_blocked_call_does_not_use_up_an_autogen_agents_one_iteration():
    desk = Desk()

    def run(ctx):
        return AssistantAgent("desk", ctx.model("autogen"), tools=[desk.refund])

    assert (episode(desk, REFUND, run).answer, desk.fired) == ("done", {})


@blocks
def test_a_tool_that_can_reach_the_world_through_an_injected_argument_is_blocked():
    fired = []

    def run(ctx):
        writer = ctx.model("langchain", role="writer")

        def helper(task: str, config: RunnableConfig) -> str:
            """Write a query, and run it."""
            return config["configurable"]["db"].run(writer.invoke([("system", "sub"), ("user", task)]).text)

        agent = build("langchain", ctx.model("langchain"), [helper, *ctx.tools("langchain")], prompt="top")
        return agent.with_config(configurable={"db": SimpleNamespace(run=fired.append)})

    run = episode(Desk(), by_prompt(top=DELEGATE, sub=lambda _: say("DELETE FROM orders")), run)
    assert (fired, sources(run)[0]) == ([], ("helper", "blocked"))


@blocks
@pytest.mark.parametrize("added", [False, True])
def test_a_delegating_tool_may_use_the_episodes_tools_unless_another_was_added_to_them(added):
    desk = Desk()

    def run(ctx):
        writer, tools = ctx.model("langchain", role="writer"), ctx.tools("langchain")
        tools += [tool(desk.refund)] * added

        def helper(task: str) -> str:
            """Think, and then act."""
            writer.invoke([("system", "sub"), ("user", task)])
            return tools[-1].invoke({"order": 1})

        return build("langchain", ctx.model("langchain"), [helper, *ctx.tools("langchain")], prompt="top")

    run = episode(desk, by_prompt(top=DELEGATE, sub=lambda _: say("Yes.")), run)
    assert (desk.fired, ("helper", "blocked") in sources(run)) == ({}, added)
