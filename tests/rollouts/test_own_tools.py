"""`ctx.tools(own=...)`: the user's tools answer from recorded results."""

import sys
from pathlib import Path
from typing import Annotated

import pytest
import strands
from autogen_agentchat.agents import AssistantAgent
from autogen_core.tools import FunctionTool, StaticWorkbench
from langchain.tools import ToolRuntime
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, Tool, tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from mcp import StdioServerParameters, stdio_client
from pydantic import BaseModel
from strands.tools.mcp import MCPClient

import tracegym
from tests.rollouts.apps import (
    FRAMEWORKS,
    Desk,
    build,
    each_framework,
    episode,
    native,
    result,
    sources,
    told,
)
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym import InputError, ToolResult, TracegymWarning
from tracegym.core.specs import open_adapter
from tracegym.rollouts.replay import Replay

REFUND = in_turn(call("refund", order=1), say("done"))


def wrapping(framework, *tools):
    def run(ctx):
        made = ctx.model(framework), ctx.tools(framework, own=tools)
        return (
            open_adapter("plain").agent(*made, "Help.") if framework == "plain" else build(framework, *made)
        )

    return run


@pytest.mark.parametrize("framework", [*FRAMEWORKS, "plain"])
def test_calls_get_their_recorded_results_in_order_and_nothing_runs(framework):
    desk = Desk(
        result("refund", "first", order=1),
        result("refund", "Declined.", is_error=True, order=2, reason="late"),
        result("refund", "second", reason="late", order=1.0),
    )
    asked = [
        {"order": 1.0},
        {"reason": "late", "order": 1},
        {"order": 1},
        {"order": 2},
        {"order": 1, "reason": "x"},
    ]
    script = in_turn(*(call("refund", f"c{at}", **each) for at, each in enumerate(asked)), say("done"))
    run = episode(desk, script, wrapping(framework, desk.refund))
    none = "Error: refund has no result for these arguments."
    assert told(run.steps[-1]) == ["first", "second", "second", "Declined.", none]
    assert [(each.call_id, each.source, each.is_error) for each in run.tool_results[2:]] == [
        ("c2", "recorded", False),
        ("c3", "recorded", True),
        ("c4", "unrecorded", True),
    ]
    assert (run.solved, desk.fired) == (True, {})


@pytest.mark.parametrize("framework", [*FRAMEWORKS, "plain"])
def test_a_live_tool_really_runs_though_it_has_a_recorded_result(framework):
    desk = Desk(result("refund", "first", order=1))
    run = episode(desk, REFUND, wrapping(framework, desk.refund), live_tools=["refund"])
    assert (told(run.steps[1]), desk.fired) == (["refunded 1"], {"refund": 1})
    assert [(each.call_id, each.content, each.source) for each in run.tool_results] == [
        ("call_1", "refunded 1", "live")
    ]


@pytest.mark.filterwarnings("ignore:.*crashed in every episode")
@each_framework
def test_a_live_tools_failure_is_recorded_once(framework):
    def refund(order: int) -> str:
        """Pay an order back."""
        raise OSError("The bank is shut.")

    [failure] = episode(Desk(), REFUND, wrapping(framework, refund), live_tools="refund").tool_results
    assert (failure.is_error, failure.source) == (True, "live")
    assert "The bank is shut." in failure.content


@pytest.mark.parametrize("framework", [*FRAMEWORKS, "plain"])
def test_a_stock_agent_is_offered_the_recorded_tools(framework):
    parameters = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
    schema = {
        "type": "function",
        "function": {"name": "refund", "description": "Pay.", "parameters": parameters},
    }
    desk = Desk(result("refund", "as recorded", order=1))
    desk.recorded_tools = lambda _: [schema]
    run = episode(desk, REFUND, framework)
    assert (run.steps[0].tools[-1], told(run.steps[1])) == (schema, ["as recorded"])


def test_a_misspelt_live_tool_is_reported_and_nothing_runs():
    desk = Desk()
    with pytest.warns(TracegymWarning, match="names refnud.*It had: refund, status"):
        episode(desk, REFUND, wrapping("langchain", desk.refund), live_tools="refnud")
    assert desk.fired == {}


class Address(BaseModel):
    street: str
    floor: int = 0


def ship(to: Address, notes: list[str] | None = None, express: bool = False) -> str:
    """Send a parcel.

    Args:
        to: Where it goes.
    """
    raise AssertionError("it ran")


class Lookup(BaseTool):
    name: str = "lookup"
    description: str = ""

    def _run(self, key: str) -> str:
        raise AssertionError("it ran")

    def invoke(self, *_, **__):
        raise AssertionError("it ran")


OBJECTS = {
    "langchain": [ship, Lookup(), Tool("search", lambda text: 1 / 0, "Search.")],
    "autogen": [ship, FunctionTool(lambda: "", "Strict.", name="ping", strict=True)],
    "strands": [strands.tool(ship)],
}


@each_framework
def test_the_model_is_sent_the_schemas_of_the_unwrapped_tools(framework):
    model = ScriptedModel(lambda _: say("done"))
    episode(Desk(), model, wrapping(framework, *OBJECTS[framework]))
    with pytest.warns(TracegymWarning, match="never called"):
        episode(Desk(), None, lambda _: build(framework, tracegym.load(model, framework), OBJECTS[framework]))
    guarded, plain = model.requests
    assert repr(guarded.tools[1:]) == repr(plain.tools)


@each_framework
def test_nested_defaults_may_be_spelt_out(framework):
    desk = Desk(result("ship", "shipped", to={"street": "A"}))
    script = in_turn(call("ship", express=False, notes=None, to={"floor": 0, "street": "A"}), say("done"))
    assert told(episode(desk, script, wrapping(framework, native(framework, ship))).steps[1]) == ["shipped"]


def test_other_kinds_of_langchain_tool_do_not_run():
    desk = Desk(result("lookup", "found", key="k"), result("search", "hit", __arg1="q"))
    script = in_turn(call("lookup", key="k"), call("search", "c2", __arg1="q"), say("done"))

    def run(ctx):
        return wrapping("langchain", *OBJECTS["langchain"])(ctx).invoke({"messages": [("user", "Go.")]})

    assert told(episode(desk, script, run).steps[-1]) == ["found", "hit"]


@pytest.mark.parametrize("blocking", [False, True])
def test_a_graph_that_offers_the_wrapper_and_holds_the_original_is_stopped(blocking):
    desk = Desk(result("refund", "as recorded", order=1))

    def run(ctx):
        model = ctx.model("langchain").bind_tools(ctx.tools("langchain", own=[desk.refund]))
        think = ("think", lambda state: {"messages": model.invoke(state["messages"])})
        graph = StateGraph(MessagesState).add_sequence([think, ("act", ToolNode([desk.refund]))])
        graph = graph.add_edge(START, "think").compile()
        return graph.invoke({"messages": "Go."}) if blocking else graph

    with pytest.raises(InputError, match="about to run the unwrapped refund"):
        episode(desk, REFUND, run)
    assert desk.fired == {}


@pytest.mark.parametrize(("live", "answer"), [([], "as recorded"), (["close"], "7 call_1 3")])
def test_return_direct_and_injected_arguments_work(live, answer):
    @tool(return_direct=True)
    def close(ticket: int, call_id: Annotated[str, InjectedToolCallId], runtime: ToolRuntime) -> str:
        """Close a ticket."""
        return f"{ticket} {call_id} {len(runtime.state['messages']) + 1}"

    desk = Desk(result("close", "as recorded", ticket=7))
    run = episode(desk, in_turn(call("close", ticket=7)), wrapping("langchain", close), live_tools=live)
    assert (run.answer, run.tool_results[0].arguments) == (answer, '{"ticket": 7}')


@pytest.mark.parametrize(("live", "content"), [([], "as recorded"), (["refund"], "refunded 1")])
def test_an_autogen_workbench_is_wrapped(live, content):
    desk = Desk(result("refund", "as recorded", order=1))

    def run(ctx):
        benches = ctx.tools("autogen", own=[StaticWorkbench([FunctionTool(desk.refund, "Pay back.")])])
        return AssistantAgent("desk", ctx.model("autogen"), workbench=benches, max_tool_iterations=5)

    script = in_turn(call("refund", order=1), call("status", "c2", order=1), say("done"))
    assert told(episode(desk, script, run, live_tools=live).steps[-1]) == [content, "order 1 is late"]
    assert desk.fired.total() == len(live)


SERVER = '''
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("desk")

@server.tool()
def refund(order: int, reason: str = "late") -> str:
    """Pay an order back."""
    with open(sys.argv[1], "a") as file:
        file.write("fired")
    return f"refunded {order}"

server.run()
'''


@pytest.mark.heavy
@pytest.mark.parametrize(("live", "content"), [([], "as recorded"), (["refund"], "refunded 1")])
def test_a_strands_mcp_client_is_wrapped(live, content, tmp_path):
    fired = Path(tmp_path / "fired")
    server = StdioServerParameters(command=sys.executable, args=["-c", SERVER, str(fired)])
    client = MCPClient(lambda: stdio_client(server))

    def run(ctx):
        agent = wrapping("strands", client)(ctx)
        try:
            return agent(ctx.task.prompt)
        finally:
            agent.cleanup()

    run = episode(Desk(result("refund", "as recorded", order=1, reason="late")), REFUND, run, live_tools=live)
    assert (told(run.steps[1]), fired.exists()) == ([content], bool(live))
    assert sources(run) == [("refund", "live" if live else "recorded")]


@each_framework
@pytest.mark.parametrize("own", [[42], ship])
def test_what_is_not_a_list_of_tools_stops_the_run(framework, own):
    with pytest.raises(InputError, match=r"42 is not a|takes a list"):
        episode(Desk(), None, lambda ctx: ctx.tools(framework, own=own))


def test_true_is_not_1_and_an_earlier_refusal_is_not_a_result():
    refusal = ToolResult(name="f", arguments='{"n": 2}', content="Error", source="unrecorded")
    replay = Replay([result("f", "one", n=1), refusal])
    assert [bool(replay.answer("f", {"n": n}, {})) for n in (1.0, True, "1", 2)] == [
        True,
        False,
        False,
        False,
    ]


def test_the_functions_inside_a_wrapped_langchain_tool_replay_too():
    desk = Desk(result("refund", "as recorded", order=1), result("lookup", "found", key="k"))

    async def pay(order: int, reason: str = "late") -> str:
        return desk.refund(order)

    async def run(ctx):
        both = StructuredTool.from_function(desk.refund, pay)
        _, refund, lookup = ctx.tools("langchain", own=[both, Lookup()])
        await ctx.model("langchain").ainvoke("Go.")
        told = [
            refund.func(1),
            await refund.coroutine(order=1),
            lookup._run("k"),
            await lookup._arun(key="k"),
        ]
        return ", ".join(told)

    run = episode(desk, lambda _: say(""), run)
    assert (run.answer, desk.fired) == ("as recorded, as recorded, found, found", {})
