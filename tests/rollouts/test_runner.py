import asyncio
import sqlite3
import threading

import pytest

import tracegym
from tests.scripted import ScriptedModel, call, in_turn, openai_server, say
from tracegym import Benchmark, Environment, InputError, Task, TracegymWarning
from tracegym.core.episode import Sink
from tracegym.core.specs import open_adapter
from tracegym.core.trajectory import Trajectory
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.session import Limits

AGENTS = ["plain", "langchain", "autogen", "strands"]
LOOK_THEN_ANSWER = in_turn(call("lookup_order", number=7), say("shipped"))


class Orders(Benchmark):
    def __init__(self):
        self.closed, self.released = [], threading.Event()

    def tasks(self, split, seed):
        return [Task(id=name, prompt=name) for name in ("first", "second", "third")]

    def open(self, task):
        def lookup_order(number: int) -> dict:
            """Find an order."""
            if number == 0:
                self.released.wait()
            return {7: {"state": "shipped"}}[number]

        return Environment(tools=[lookup_order], close=lambda: self.closed.append(task.id))

    def verify(self, task, environment, answer):
        return answer == "shipped"


def run(script, agent="plain", benchmark=None, **fields):
    benchmark = benchmark or Orders()
    runner = Runner(benchmark, ScriptedModel(script), open_adapter(agent), **fields)
    return runner.run_all((task, 0) for task in benchmark.tasks("test", 0))


def only_for_second(special):
    return lambda request: (special if request.messages[1].content == "second" else LOOK_THEN_ANSWER)(request)


@pytest.mark.parametrize("agent", AGENTS)
def test_an_episode_is_recorded_scored_and_closed(agent):
    orders = Orders()
    first, *_ = run(LOOK_THEN_ANSWER, agent, orders, rewards={"turns": lambda run, _: len(run.steps)})
    assert (first.status, first.answer, first.solved) == ("done", "shipped", True)
    assert first.score.components == {"turns": 2}
    assert [(each.call_id, each.content) for each in first.tool_results] == [
        ("call_1", '{"state": "shipped"}')
    ]
    assert sorted(orders.closed) == ["first", "second", "third"]


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"number": "x"}, "Error: number: Input should be"),
        ({}, "Error: number: Field"),
        ({"number": 8}, "Error: KeyError"),
    ],
)
def test_a_bad_call_is_answered_with_an_error_and_the_episode_goes_on(agent, arguments, told):
    first, *_ = run(in_turn(call("lookup_order", **arguments), say("lost")), agent)
    assert first.steps[1].messages[-1].content.startswith(told)
    assert (first.status, first.score.outcome, first.tool_results[0].is_error) == ("done", 0, True)


@pytest.mark.parametrize("agent", AGENTS)
def test_running_out_of_turns_is_a_failure_with_a_score(agent):
    def forever(request):
        return call("lookup_order", id=f"call_{len(request.messages)}", number=7)

    first, *_ = run(forever, agent, limits=Limits(max_turns=3))
    assert (first.status, len(first.steps), first.score.outcome) == ("truncated", 3, 0)


@pytest.mark.heavy
@pytest.mark.parametrize("agent", AGENTS)
def test_a_tool_that_never_returns_ends_its_episode_and_the_run_goes_on(agent):
    orders = Orders()
    run(LOOK_THEN_ANSWER, agent)  # the framework's first run imports more of it
    hang = only_for_second(lambda _: call("lookup_order", number=0))
    first, second, third = run(hang, agent, orders, limits=Limits(timeout=2), concurrency=1)
    orders.released.set()
    assert (first.solved, second.status, second.score.outcome, third.solved) == (True, "truncated", 0, True)
    assert second.error == "The tool lookup_order did not return within the time limit of 2 s."


@pytest.mark.heavy
@pytest.mark.parametrize(("fault", "cause"), [("silence", "did not answer within"), ("hang-up", "onnect")])
def test_a_lost_model_server_is_an_infra_error_outside_the_rate(fault, cause, monkeypatch):
    released = threading.Event()

    def fail(request):
        if fault == "silence":
            released.wait()

    with openai_server(only_for_second(fail)) as server:
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        options = {"benchmark": Orders, "model": "litellm:openai/scripted", "agent": "langchain"}
        tracegym.evaluate(**options, tasks=1)  # litellm's first call imports more of it
        evaluation = tracegym.evaluate(**options, tasks=3, timeout=3 if fault == "silence" else 60)
        released.set()
    assert (evaluation.tasks, evaluation.solved, evaluation.rate, evaluation.infra_errors) == (2, 2, 1.0, 1)
    assert (evaluation.results[1].status, evaluation.results[1].outcome) == ("infra_error", None)
    assert cause in evaluation.results[1].error


def test_the_runners_sampling_replaces_the_agents_and_each_call_has_its_own_stream():
    model, task = ScriptedModel(LOOK_THEN_ANSWER), Task(id="1", prompt="Go.")
    Runner(Orders(), model, open_adapter("plain"), temperature=0.6).run_all([(task, 1), (task, 2)])
    assert [each.sampling for each in model.requests] == [
        tracegym.Sampling(temperature=0.6, max_tokens=512)
    ] * 4
    assert len({each.random_stream for each in model.requests}) == 4


@pytest.mark.parametrize("reward", [lambda *_: 1 / 0, lambda *_: float("nan"), lambda *_: None])
def test_a_reward_that_cannot_be_computed_is_absent_with_a_reason(reward):
    with pytest.warns(TracegymWarning, match="The reward odd could not be computed"):
        first, *_ = run(LOOK_THEN_ANSWER, rewards={"odd": reward})
    assert (first.score.outcome, first.score.components, list(first.score.absent)) == (1, {}, ["odd"])


def test_an_answer_that_crashes_the_verifier_is_unsolved_and_stays_in_the_rate():
    class Numbers(Orders):
        def verify(self, task, environment, answer):
            return int(answer) == 7

    with pytest.warns(TracegymWarning, match="verifier failed"):
        evaluation = tracegym.evaluate(Numbers, ScriptedModel(LOOK_THEN_ANSWER), tasks=3)
    assert (evaluation.tasks, evaluation.solved) == (3, 0)
    assert "ValueError" in evaluation.results[0].error


@pytest.mark.parametrize("verdict", [None, "yes", 2, -0.1, float("nan")])
def test_a_verdict_that_is_not_from_0_to_1_stops_the_run(verdict):
    class Odd(Orders):
        def verify(self, task, environment, answer):
            return verdict

    with pytest.raises(InputError, match="Return a bool, or 0 to 1"):
        run(LOOK_THEN_ANSWER, benchmark=Odd())


async def evaluate_inside_a_loop():
    return tracegym.evaluate(Orders, ScriptedModel(LOOK_THEN_ANSWER), tasks=3)


def test_it_runs_where_an_event_loop_is_running_already():
    assert asyncio.run(evaluate_inside_a_loop()).solved == 3


@pytest.mark.parametrize("agent", AGENTS)
def test_state_that_is_bound_to_its_thread_works_through_an_episode(agent):
    class Database(Orders):
        def open(self, task):
            database = sqlite3.connect(":memory:")

            def lookup_order(number: int) -> str:
                database.execute("CREATE TABLE seen AS SELECT ?", [number])
                return "shipped"

            return Environment(tools=[lookup_order], state=database, close=database.close)

        def verify(self, task, environment, answer):
            return environment.state.execute("SELECT * FROM seen").fetchall() == [(7,)]

    assert [each.solved for each in run(LOOK_THEN_ANSWER, agent, Database())] == [True] * 3


def test_a_caller_may_skip_episodes_and_change_what_the_store_gets(tmp_path):
    orders, store = Orders(), tmp_path / "runs.jsonl"
    runner = Runner(orders, ScriptedModel(LOOK_THEN_ANSWER), open_adapter("plain"), Sink(store))

    async def some(task, seed):
        if task.id == "second":
            return Trajectory(id="skipped", task=task)
        return await runner.run(task, seed, on_end=lambda run: run.model_copy(update={"answer": "changed"}))

    runs = runner.run_all(((task, 0) for task in orders.tasks("test", 0)), run=some)
    assert [each.answer for each in runs] == ["shipped", None, "shipped"]
    assert [each.answer for each in tracegym.open_traces(store).trajectories()] == ["changed", "changed"]
