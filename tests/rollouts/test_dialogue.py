import json
import sys
import threading
from dataclasses import replace

import pytest

import tracegym
from tests.games import Corridor
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym import Environment, InfraError, InputError, TracegymWarning, Transition
from tracegym.adapters.plain import PlainAdapter
from tracegym.core.rewards import open_rewards
from tracegym.rollouts.runner import Runner

AGENTS = ["plain", "langchain", "autogen", "strands"]
WALK = ("right", "dance", "", "right", "right")
SEEN = ("Leave test hall 0.\nat 0", "at 1", "at 1", "at 1", "at 2")


def play(tmp_path, benchmark=Corridor, script=None, tasks=1, **options):
    model = ScriptedModel(script or (lambda _: say("right")))
    tracegym.evaluate(benchmark, model, store=tmp_path / "traces.db", tasks=tasks, **options)
    return sorted(tracegym.Store(tmp_path / "traces.db").trajectories(), key=lambda run: run.task.id)


def with_step(step):
    """The first task gets this step, and the others the usual one."""

    class Odd(Corridor):
        def open(self, task):
            usual = super().open(task)
            return replace(usual, step=step) if task.id.endswith("-0") else usual

    return Odd()


def a_graph(ctx):
    from langchain.agents import create_agent

    return create_agent(ctx.model("langchain"), system_prompt=ctx.system_prompt)


def a_graph_with_memory(ctx):
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver

    return create_agent(ctx.model("langchain"), system_prompt=ctx.system_prompt, checkpointer=InMemorySaver())


def a_strands_agent(ctx):
    from strands import Agent

    return Agent(ctx.model("strands"), system_prompt=ctx.system_prompt, callback_handler=None)


def an_autogen_agent(ctx):
    from autogen_agentchat.agents import AssistantAgent

    return AssistantAgent("walker", ctx.model("autogen"), system_message=ctx.system_prompt)


def one_reply(ctx):
    assert ctx.task.prompt == ctx.messages[-1]["content"]
    return ctx.model("langchain").invoke(ctx.messages)


@pytest.mark.parametrize(
    "agent", [*AGENTS, a_graph, a_graph_with_memory, a_strands_agent, an_autogen_agent, one_reply]
)
def test_every_agent_has_the_same_conversation(agent, tmp_path):
    [run] = play(tmp_path, script=in_turn(*map(say, WALK)), agent=agent)
    assert (run.status, run.solved, run.answer) == ("done", True, "right")
    turns = [each for pair in zip(SEEN, WALK, strict=True) for each in pair][:-1]
    last = run.steps[-1].messages
    blank = "[blank text]"  # Strands' own word for an empty reply
    assert [(each.content or "").replace(blank, "") for each in last] == ["Walk.", *turns]
    assert [each.role for each in last] == ["system", *["user", "assistant"] * 4, "user"]
    assert run.step_rewards == [-0.1, -0.1, -0.1, -0.1, 1.0]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_stock_agent_forgets_nothing_of_a_long_episode(agent, tmp_path):
    [run] = play(tmp_path, script=lambda _: say("wait"), agent=agent, max_turns=25)
    assert (run.status, run.solved, len(run.steps)) == ("truncated", False, 25)
    assert len(run.steps[-1].messages) == 50


def test_a_program_is_run_for_each_turn(tmp_path):
    log, program = tmp_path / "seen", tmp_path / "agent.py"
    program.write_text(
        "import json, os, sys\n"
        "task = json.load(open(os.environ['TRACEGYM_TASK_FILE']))\n"
        f"print(json.dumps([sys.stdin.read(), len(task['messages'])]), file=open({str(log)!r}, 'a'))\n"
        "print('right')\n"
    )
    with pytest.warns(TracegymWarning, match="model"):
        [run] = play(tmp_path, agent=f"cmd:{sys.executable} {program}")
    assert run.solved
    assert [*map(json.loads, log.read_text().splitlines())] == [[SEEN[0], 2], ["at 1", 4], ["at 2", 6]]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_tool_can_pay_and_end_the_episode(agent, tmp_path):
    class ByTool(Corridor):
        def open(self, task):
            usual = super().open(task)

            def walk(way: str):
                """Take a step."""
                return usual.step(way)

            return Environment(tools=[walk], observation=usual.observation, state=usual.state)

    [run] = play(
        tmp_path, ByTool, lambda asked: call("walk", f"c{len(asked.messages)}", way="right"), agent=agent
    )
    assert (run.status, run.solved, len(run.steps)) == ("done", True, 3)
    assert run.steps[0].messages[-1].content == SEEN[0]
    assert [each.content for each in run.tool_results] == ["at 1", "at 2", "at 3"]
    assert run.step_rewards == [-0.1, -0.1, 1.0]


def test_the_return_is_a_reward():
    runner = Runner(Corridor(), ScriptedModel(lambda _: say("right")), PlainAdapter())
    runner = replace(runner, rewards=open_rewards({"return": 1})[1])
    [run] = runner.run_all([(tracegym.Task(id="a"), 0)])
    assert run.score.components == {"return": pytest.approx(0.8)}


def raising(error):
    def step(action):
        raise error

    return step


@pytest.mark.heavy
@pytest.mark.parametrize("agent", ["plain", "strands", one_reply])
@pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")
@pytest.mark.parametrize(
    ("step", "status", "cause"),
    [
        (raising(KeyError("wall")), "truncated", "The environment failed"),
        (raising(SystemExit(3)), "truncated", "The environment failed"),
        (raising(InfraError("The game's server is down.")), "infra_error", "server is down"),
        (lambda _: threading.Event().wait(30), "truncated", "The environment did not return"),
        (lambda _: Transition("on and on"), "truncated", "12 turns"),
        (lambda _: Transition("fine", float("nan")), "truncated", "finite reward"),
        (lambda _: Transition(None), "truncated", "a text"),
        (lambda _: None, "truncated", "Return a tracegym.Transition"),
        (raising(InputError("No such way.")), "truncated", "No such way"),
    ],
)
def test_a_faulty_environment_costs_only_its_own_episode(step, status, cause, agent, tmp_path):
    timeout = 4 if "did not return" in cause else 100
    odd, *others = play(tmp_path, with_step(step), tasks=3, timeout=timeout, agent=agent)
    assert (odd.status, odd.solved, odd.score is None) == (status, False, status == "infra_error")
    assert cause in odd.error
    assert [run.solved for run in others] == [True, True]


@pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")
def test_an_agent_that_calls_no_model_cannot_play_for_ever(tmp_path):
    actions = []
    endless = with_step(lambda action: actions.append(action) or Transition("on"))
    [run] = play(tmp_path, endless, agent=lambda ctx: "wait", max_turns=5)
    assert (run.status, len(actions)) == ("truncated", 5)


def test_a_first_observation_may_be_empty_but_must_be_text(tmp_path):
    class Blank(Corridor):
        def tasks(self, split, seed):
            return [tracegym.Task(id="empty"), tracegym.Task(id="odd")]

        def open(self, task):
            return replace(super().open(task), observation="" if task.id == "empty" else {"at": 0})

    empty, odd = play(tmp_path, Blank, tasks=2)
    assert (empty.solved, empty.steps[0].messages[-1].content) == (True, "nothing")
    assert (odd.status, "Give a text" in odd.error) == ("infra_error", True)


def test_solves_by_different_ways_are_no_duplicates(tmp_path):
    for way in (["right"] * 3, ["left", *["right"] * 4], ["right"] * 3):
        model = ScriptedModel(in_turn(*map(say, way)))
        tracegym.collect(Corridor, model, store=tmp_path / "traces.db", tasks=1, keep_solved=True)
    assert len(tracegym.Store(tmp_path / "traces.db")) == 2


@pytest.mark.heavy
def test_a_sound_environment_passes_the_checks_and_one_that_anything_wins_does_not():
    class Won(Corridor):
        def open(self, task):
            return replace(super().open(task), step=lambda _: Transition("out", done=True), state={"at": 3})

    assert tracegym.check_plugin("babyai", tasks=10).passed
    assert tracegym.check_plugin(Corridor()).passed
    assert not tracegym.check_plugin(Won()).passed


def test_a_benchmark_sets_the_turn_limit_unless_it_is_given():
    class Long(Corridor):
        max_turns = 20

    model = ScriptedModel(lambda _: say("wait"))
    assert tracegym.evaluate(Long, model, tasks=1).settings["max_turns"] == len(model.requests) == 20
    tracegym.evaluate(Long, model, tasks=1, max_turns=12)
    assert len(model.requests) == 32


def test_an_adapter_that_cannot_converse_is_refused():
    class Forgetful(PlainAdapter):
        converse = None

    with pytest.raises(InputError, match="Forgetful cannot play step by step"):
        Runner(Corridor(), ScriptedModel(lambda _: say("right")), Forgetful()).run_all(
            [(tracegym.Task(id="a"), 0)]
        )
