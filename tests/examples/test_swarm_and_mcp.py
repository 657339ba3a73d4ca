"""From recorded runs to a swapped model, with an AutoGen Swarm and with a Strands agent on an MCP server."""

import json
from collections import Counter
from contextlib import chdir
from pathlib import Path

import pytest
from autogen_ext.models.openai import OpenAIChatCompletionClient
from click.testing import CliRunner
from openai import AsyncOpenAI
from strands.models.openai import OpenAIModel

import tracegym
from tests.examples import apps, networks, shop
from tests.examples.apps import McpApp, SwarmApp, teacher
from tests.scripted import ScriptedModel, call, openai_server
from tracegym.app.cli import main

pytestmark = pytest.mark.heavy

STORE = "store:traces.db"
LIMITS = {"max_turns": 6, "max_tokens": 40}
#: Every ticket reads alike. Only the state of the shop at that moment tells its cause.
TICKETS = {f"T-{n}": (f"Ticket {n}", "deploy" if n % 2 else "network") for n in range(40)}


def hosted(framework, url):
    if framework == "strands":
        return OpenAIModel(client=AsyncOpenAI(base_url=url, api_key="unused"), model_id="large")
    abilities = dict.fromkeys(["function_calling", "json_output", "structured_output", "vision"], True)
    info = abilities | {"family": "unknown"}
    return OpenAIChatCompletionClient(model="large", base_url=url, api_key="unused", model_info=info)


def happen(cause):
    Path("deploy.txt").write_text("failed" if cause == "deploy" else "fine")


def real_calls():
    """Those since the last time of asking."""
    calls = Path("calls.txt")
    found = Counter(calls.read_text().split())
    calls.write_text("")
    return found


def results_in(store, name):
    with tracegym.Store(store) as traces:
        runs = list(traces.trajectories())
    return Counter(result.source for run in runs for result in run.tool_results if result.name == name)


def agent_function(app, wrap=True):
    def run(ctx):
        tools = ctx.tools(app.framework, own=app.tools) if wrap else app.tools
        return app.build(lambda role: ctx.model(app.framework, role=role), tools)

    return run


@pytest.fixture(scope="module", params=[SwarmApp, McpApp])
def app(request, tmp_path_factory):
    """The app, in a folder where its runs have been recorded and then labelled from a sheet."""
    with chdir(tmp_path_factory.mktemp("shop")), request.param().connected() as app:
        with openai_server(teacher) as server:
            model = hosted(app.framework, server.url)
            for ticket, (text, cause) in TICKETS.items():
                happen(cause)
                agent = app.build(lambda _: model, app.tools)
                with tracegym.episode(task=ticket):
                    app.ask(tracegym.record(agent, store="traces.db"), text)
        assert real_calls() == {"last_deploy": 40, "roll_back": 20}
        Path("deploy.txt").write_text("long ago")
        rows = "".join(f"{ticket},{cause}\n" for ticket, (_, cause) in TICKETS.items())
        Path("causes.csv").write_text(f"task,answer\n{rows}")
        done = CliRunner().invoke(main, ["traces", "label", "causes.csv", "--store", "traces.db"])
        assert done.exit_code == 0, done.output
        yield app


def test_the_sheet_tells_the_teachers_right_answers_from_its_wrong_one(app):
    with tracegym.Store("traces.db") as store:
        runs = list(store.trajectories())
    assert sorted(run.task.id for run in runs) == sorted(TICKETS)
    assert [run.task.id for run in runs if not run.solved] == ["T-3"]
    assert {step.agent for run in runs for step in run.steps} == app.roles


def test_a_trained_model_takes_the_teachers_place_and_no_tool_runs_until_then(app):
    run = {"agent": agent_function(app), **LIMITS}
    base = networks.saved("base", apps.__file__, shop.__file__)
    sft = {"lora_rank": 0, "epochs": 8, "batch_size": 2, "learning_rate": 0.015}
    tracegym.train_sft(base, store="traces.db", out="sft", **sft)
    grpo = {"steps": 1, "tasks_per_step": 4, "rollouts": 8, "temperature": 1.25, "learning_rate": 1e-4}
    checkpoint = tracegym.train_grpo("sft", STORE, out="trained", store="rollouts.db", **grpo, **run)
    recorded = tracegym.evaluate(STORE, "recorded", out="recorded.json")
    tracegym.evaluate(STORE, base, out="base.json", **run)
    trained = tracegym.evaluate(STORE, "trained", out="trained.json", store="eval.db", **run)

    assert real_calls() == {}
    assert results_in("rollouts.db", "roll_back")["recorded"] > 0
    held_out = [result.task for result in trained.results]
    deploys = sum(TICKETS[ticket][1] == "deploy" for ticket in held_out)
    assert 0 < deploys < len(held_out)
    assert results_in("eval.db", "roll_back") == {"recorded": deploys}

    assert checkpoint.recipe[1].history[0]["grad_norm"] > 0
    assert checkpoint.recipe[0].data["trajectories"] <= len(TICKETS.keys() - {*held_out, "T-3"})
    with tracegym.Store("rollouts.db") as rollouts:
        assert not {each.task.id for each in rollouts.trajectories()} & set(held_out)
    assert (trained.rate, recorded.solved) == (1, len(set(held_out) - {"T-3"}))
    done = CliRunner().invoke(main, ["compare", "base.json", "trained.json", "--json"])
    assert json.loads(done.stdout)["difference"] > 0.5
    assert json.loads(done.stdout)["p_value"] < 0.05

    model = tracegym.load("trained", framework=app.framework)
    for cause in ("deploy", "network"):
        happen(cause)
        assert app.ask(app.build(lambda _: model, app.tools), "Ticket 41") == cause
    assert real_calls() == {"last_deploy": 2, "roll_back": 1}


def reckless(request):
    """Rolls back whatever happened, before it looks."""
    reply = teacher(request)
    if reply.tool_calls and reply.tool_calls[0].name == "last_deploy":
        return call("roll_back", "call_1", service="shop")
    return reply


@pytest.mark.filterwarnings("ignore:The model called roll_back")
@pytest.mark.parametrize("way", ["wrapped", "unwrapped", "live"])
def test_the_writing_tool_runs_only_if_it_is_named_as_live(app, way):
    live = {"live_tools": ["roll_back"]} if way == "live" else {}
    agent = agent_function(app, wrap=way != "unwrapped")
    result = tracegym.evaluate(STORE, ScriptedModel(reckless), agent=agent, **live, **LIMITS)
    networks = sum(TICKETS[each.task][1] == "network" for each in result.results)
    assert 0 < networks < result.tasks
    assert (result.unrecorded_calls, result.blocked_calls > 0, real_calls()) == {
        "wrapped": (networks, False, {}),
        "unwrapped": (0, True, {}),
        "live": (0, False, {"roll_back": result.tasks}),
    }[way]
