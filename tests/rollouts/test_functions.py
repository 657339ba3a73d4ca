"""What an agent function is given, what it may return, and how its faults are reported."""

import asyncio
import enum
import json
import shlex
import threading
from contextlib import suppress

import pytest
import strands
from autogen_agentchat.agents import AssistantAgent
from click.testing import CliRunner
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

import tracegym
from tests.rollouts.apps import Desk, build, each_framework, episode, episodes, native, told
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym import InputError, Task, TracegymError, TracegymWarning
from tracegym.app.cli import main

LOOK = in_turn(call("status", order=1), say("done"))


def ask(ctx):
    return ctx.model("langchain").invoke(ctx.task.prompt)


@each_framework
@pytest.mark.parametrize("style", ["agent", "sync", "async"])
def test_a_function_returns_its_agent_or_its_frameworks_result(framework, style):
    def agent(ctx):
        return build(framework, ctx.model(framework), ctx.tools(framework), prompt=ctx.system_prompt)

    async def asynchronous(ctx):
        if framework == "langchain":
            return await agent(ctx).ainvoke({"messages": [("user", ctx.task.prompt)]})
        if framework == "autogen":
            return await agent(ctx).run(task=ctx.task.prompt)
        return await agent(ctx).invoke_async(ctx.task.prompt)

    def blocking(ctx):
        if framework == "langchain":
            return agent(ctx).invoke({"messages": [("user", ctx.task.prompt)]})["messages"][-1]
        if framework == "autogen":
            return asyncio.run(asynchronous(ctx)).messages[-1]
        return agent(ctx)(ctx.task.prompt).message

    run = episode(Desk(), LOOK, {"agent": agent, "sync": blocking, "async": asynchronous}[style])
    assert (run.status, run.answer, [step.agent for step in run.steps]) == ("done", "done", ["main"] * 2)
    assert [each.content for each in run.steps[1].messages] == ["Help.", "Ticket 0", None, "order 1 is late"]


class Verdict(BaseModel):
    label: str


@pytest.mark.parametrize(
    ("value", "answer"),
    [
        ({"label": "né", "messages": []}, '{"label": "né", "messages": []}'),
        (Verdict(label="x"), '{"label":"x"}'),
        (enum.Enum("Label", {"A": "a"}).A, "a"),
        (True, "true"),
        (7, "7"),
    ],
)
def test_other_values_become_text(value, answer):
    assert episode(Desk(), lambda _: say(""), lambda ctx: ask(ctx) and value).answer == answer


def test_a_value_that_is_no_answer_stops_the_run():
    with pytest.raises(InputError, match="returned a object"):
        episode(Desk(), None, lambda _: object())


@pytest.mark.heavy
@pytest.mark.parametrize("style", ["sync function", *("langchain", "autogen", "strands")])
def test_64_episodes_run_at_once_and_nested_code_finds_its_own(style):
    together = threading.Barrier(64, timeout=60)

    def whoami() -> str:
        """Say which episode this is."""
        together.wait()
        return tracegym.current().episode_id

    def run(ctx):
        if style == "sync function":
            return ask(ctx) and whoami()
        return build(style, ctx.model(style), ctx.tools(style, own=[native(style, whoami)]))

    def script(request):
        return call("whoami") if request.tools and not told(request) else say("".join(told(request)))

    live = [] if style == "sync function" else ["whoami"]
    runs = episodes(Desk(), script, run, tasks=64, live_tools=live)
    assert [each.answer for each in runs] == [each.id for each in runs]
    assert (len(runs), tracegym.current()) == (64, None)


def test_a_sync_function_that_hangs_is_truncated_and_can_do_no_more():
    desk, released, over = Desk(), threading.Event(), threading.Event()

    def run(ctx):
        tools = ctx.tools("langchain", own=[desk.refund])
        released.wait()
        with suppress(tracegym.LimitError):
            tools[-1].invoke({"order": 1})
        over.set()

    assert episode(desk, None, run, timeout=1, live_tools="refund").status == "truncated"
    released.set()
    assert (over.wait(30), desk.fired) == (True, {})


def test_a_graph_is_given_the_tasks_structured_input():
    class State(MessagesState):
        customer: str

    class Customers(Desk):
        def tasks(self, split, seed):
            yield Task(id="1", prompt="Hello", input={"customer": "Kim"})

    def run(ctx):
        def greet(state):
            return {
                "messages": ctx.model("langchain").invoke(f"{state['messages'][0].text} {state['customer']}")
            }

        return StateGraph(State).add_node(greet).add_edge(START, "greet").compile()

    assert episode(Customers(), lambda request: say(request.messages[0].content), run).answer == "Hello Kim"


def test_a_function_that_never_calls_the_model_does_not_pass_for_it():
    with pytest.warns(TracegymWarning, match="never called --model"):
        evaluation = tracegym.evaluate(Desk, ScriptedModel(None), agent=lambda _: "done", tasks=2)
    assert evaluation.settings["model"] == "scripted (never called)"


def test_a_bug_before_the_first_model_call_fails_the_run_and_names_its_line():
    with pytest.raises(TracegymError, match=r"every episode: KeyError: 'x' \(test_functions.py, line \d+\)"):
        episodes(Desk(), None, lambda _: {}["x"], tasks=3)


def test_crashes_that_the_model_may_have_caused_are_scored_and_reported():
    with pytest.warns(TracegymWarning, match="crashed in every episode: JSONDecodeError"):
        runs = episodes(Desk(), lambda _: say("no"), lambda ctx: json.loads(ask(ctx).content), tasks=2)
    assert [(each.status, each.score.outcome) for each in runs] == [("agent_error", 0)] * 2


def test_an_agent_kept_from_an_earlier_episode_stops_the_run():
    made = []

    def run(ctx):
        made.append(ctx.model("langchain"))
        return made[0].invoke("Go.")

    with pytest.raises(InputError, match="of an earlier episode"):
        episodes(Desk(), lambda _: say("done"), run, tasks=2, concurrency=1)


@each_framework
def test_a_run_that_waits_for_a_person_is_paused_and_unsolved(framework):
    desk = Desk()

    def run(ctx):
        model, tools = ctx.model(framework), ctx.tools(framework, own=[desk.refund])
        if framework == "autogen":
            return AssistantAgent("desk", model, handoffs=["user"])
        if framework == "langchain":
            approval = HumanInTheLoopMiddleware({"refund": True})
            return build(framework, model, tools, middleware=[approval], checkpointer=InMemorySaver())
        agent = build(framework, model, tools)
        agent.hooks.add_callback(strands.hooks.BeforeToolCallEvent, lambda event: event.interrupt("approve"))
        return agent

    reply = call("transfer_to_user") if framework == "autogen" else call("refund", order=1)
    with pytest.warns(TracegymWarning, match="wait for a person"):
        run = episode(desk, in_turn(reply), run, live_tools="refund")
    assert (run.status, run.score.outcome, desk.fired) == ("paused", 0, {})


def test_a_verifier_replaces_the_benchmarks_and_the_settings_stay_json():
    def lenient(task, answer, label):
        return answer == "nearly"

    model = ScriptedModel(lambda _: say("nearly"))
    evaluation = tracegym.evaluate(Desk, model, agent=ask, verifier=lenient, tasks=2)
    settings = json.loads(evaluation.to_json())["settings"]
    assert (evaluation.solved, settings["agent"]) == (2, f"{__name__}:ask")
    assert settings["verifier"].endswith("lenient")


def test_a_model_that_answers_alone_runs_without_the_function():
    model = ScriptedModel(lambda _: say("done"))
    model.answers_alone = True
    assert episode(Desk(), model, lambda _: 1 / 0, keep="judge=expert").solved


APP = """
import tracegym
def run(ctx):
    from tracegym.core.specs import open_adapter
    ctx.model("plain", role="judge")
    return open_adapter("plain").agent(ctx.model("plain"), ctx.tools("plain"), ctx.system_prompt)
def two(ctx, other): ...
def streams(ctx): yield
def misspelt(ctx):
    try:
        ctx.model("langchian")
    except Exception:
        return "caught"
def lacking(ctx): import not_installed
def buggy(ctx): return ctx.prompt
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    line = "eval --benchmark minictf --model expert --tasks 2 --json"
    return lambda flags: CliRunner().invoke(main, shlex.split(f"{line} {flags}"), catch_exceptions=False)


def test_the_command_line_runs_a_function_from_a_file(command):
    result = json.loads(
        command("--agent app.py:run --keep judge=expert --live-tools a,b --live-tools c").stdout
    )
    assert result["solved"] == 2
    assert (result["settings"]["keep"], result["settings"]["live_tools"]) == (
        ["judge=expert"],
        ["a", "b", "c"],
    )


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--agent app.py:walk", 2, "has no attribute 'walk'"),
        ("--agent nowhere:run", 2, "No module named 'nowhere'"),
        ("--agent script.py:run", 2, "exits on import"),
        ("--agent app.py:two", 2, "missing a required argument: 'other'"),
        ("--agent app.py:streams", 2, "yields"),
        ("--agent app.py:misspelt", 2, "Did you mean langchain?"),
        ("--agent app.py:lacking", 2, "No module named 'not_installed'"),
        ("--agent app.py:buggy", 1, "no attribute 'prompt' (app.py, line 15)"),
        ("--agent app.py:run --keep judge", 2, "write ROLE=SPEC"),
        ("--agent app.py:run --keep a=expert --keep a=expert", 2, "named twice"),
        ("--agent app.py:run --keep jugde=expert", 2, "Did you mean judge?"),
        ("--agent app.py:run --keep judge=./nowhere", 2, "no model folder"),
        ("--keep judge=expert", 2, "A stock agent has no roles"),
    ],
)
def test_a_wrong_function_or_role_is_named(command, flags, code, message):
    done = command(flags)
    assert (done.exit_code, done.stdout) == (code, "")
    assert message in done.stderr
