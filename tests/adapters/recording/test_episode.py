"""`tracegym.episode`: several runs as one trajectory."""

import asyncio
import contextvars
import json
import threading
from pathlib import Path

import pytest

import tracegym
from tests.adapters.recording.agents import FRAMEWORKS, LANGCHAIN, conversation
from tests.scripted import openai_server


@pytest.fixture
def agent(server):
    return tracegym.record(LANGCHAIN.agent(server.url))


def test_runs_of_three_frameworks_become_one_scored_trajectory(server, stored):
    with tracegym.episode(store="traces.db", task="ticket-42", tags={"team": "blue"}) as episode:
        for framework in FRAMEWORKS:
            framework.ask(tracegym.record(framework.agent(server.url, name=framework.name)), framework.name)
        episode.score(1.0)
    [run] = stored()
    assert (run.id, run.task.id, run.task.prompt) == (episode.id, "ticket-42", "langchain")
    assert (run.status, run.answer, run.tags, run.solved) == ("done", "Tea costs 3.", {"team": "blue"}, True)
    assert [step.agent for step in run.steps[::2]] == ["langchain", "autogen", "strands"]
    assert (len(run.steps), len(run.tool_results)) == (6, 6)


def test_episodes_in_concurrent_tasks_stay_apart(framework, server, stored):
    async def work(name):
        async with tracegym.episode(task=name):
            for _ in range(2):
                await framework.run(tracegym.record(framework.agent(server.url)), name)

    async def main():
        await asyncio.gather(work("one"), work("two"))

    asyncio.run(main())
    prompts = {run.task.id: [step.messages[1].content for step in run.steps] for run in stored()}
    assert prompts == {"one": ["one"] * 4, "two": ["two"] * 4}


def test_every_store_gets_the_whole_trajectory(agent, server, stored):
    late = tracegym.record(LANGCHAIN.agent(server.url), "late.db")
    with tracegym.episode("episode.db") as episode:
        LANGCHAIN.ask(agent, "First")
        LANGCHAIN.ask(late, "Second")
    episode.score(0.5)
    [run] = stored("episode.db")
    assert (len(run.steps), len(run.tool_results), run.score.outcome) == (4, 4, 0.5)
    assert stored() == stored("late.db") == [run]


def test_one_file_under_two_names_is_written_once(server):
    Path("link").symlink_to(Path.cwd())
    with tracegym.episode("link/traces.jsonl"):
        LANGCHAIN.ask(tracegym.record(LANGCHAIN.agent(server.url), "jsonl:traces.jsonl"), "Tea?")
    lines = Path("traces.jsonl").read_text().splitlines()
    assert all(map(json.loads, lines))
    assert len(lines) == len(set(lines)) > 0


def test_an_exception_ends_the_episode_and_passes_through(agent, stored):
    for error in (KeyError("oops"), KeyboardInterrupt()):
        with pytest.raises(type(error)), tracegym.episode():
            LANGCHAIN.ask(agent, "Tea?")
            raise error
    assert [(run.status, run.error, len(run.steps)) for run in stored()] == [
        ("agent_error", "KeyError: 'oops'", 2),
        ("interrupted", "KeyboardInterrupt", 2),
    ]


def test_a_caught_failure_counts_unless_a_later_run_goes_well(stored):
    with openai_server(
        lambda request: 400 if request.messages[1].content == "bad" else conversation(request)
    ) as s:
        agent = tracegym.record(LANGCHAIN.agent(s.url))
        for retry in (False, True):
            with tracegym.episode():
                with pytest.raises(Exception, match="scripted 400"):
                    LANGCHAIN.ask(agent, "bad")
                if retry:
                    LANGCHAIN.ask(agent, "good")
    assert [run.status for run in stored()] == ["agent_error", "done"]


def test_a_stream_that_outlives_its_episode_loses_no_step(agent, stored):
    with tracegym.episode():
        stream = agent.stream({"messages": [("user", "Tea?")]})
        next(stream)
    list(stream)
    [run] = stored()
    assert (run.status, len(run.steps), len(run.tool_results)) == ("interrupted", 2, 2)


def test_an_inner_episode_and_a_later_run_are_trajectories_of_their_own(agent, stored):
    with tracegym.episode(task="outer"):
        with tracegym.episode(task="inner"):
            LANGCHAIN.ask(agent, "A")
        LANGCHAIN.ask(agent, "B")
    LANGCHAIN.ask(agent, "C")
    runs = {run.task.prompt: run for run in stored()}
    assert (runs["A"].task.id, runs["B"].task.id) == ("inner", "outer")
    assert [len(runs[prompt].steps) for prompt in "ABC"] == [2, 2, 2]


def test_a_thread_joins_only_with_the_context(agent, stored):
    with tracegym.episode(task="joined"):
        for thread in (
            threading.Thread(target=contextvars.copy_context().run, args=(LANGCHAIN.ask, agent, "A")),
            threading.Thread(target=LANGCHAIN.ask, args=(agent, "B")),
        ):
            thread.start()
            thread.join()
    assert [(run.task.id == "joined", run.task.prompt, len(run.steps)) for run in stored()] == [
        (True, "A", 2),
        (False, "B", 2),
    ]


def test_a_task_that_has_a_prompt_is_kept(agent, stored):
    task = tracegym.Task(id="7", prompt="What does tea cost?", family="shop")
    with tracegym.episode(task=task):
        LANGCHAIN.ask(agent, "Tea?")
    assert stored()[0].task == task


def test_an_episode_that_records_nothing_says_so(server):
    with pytest.warns(tracegym.TracegymWarning, match="No recorded agent ran"), tracegym.episode("traces.db"):
        LANGCHAIN.ask(LANGCHAIN.agent(server.url), "Tea?")
    with pytest.warns(tracegym.TracegymWarning, match="has no store"), tracegym.episode() as episode:
        LANGCHAIN.ask(tracegym.record(LANGCHAIN.agent(server.url), None), "Tea?")
    assert len(episode.trajectory.steps) == 2


@pytest.mark.parametrize(
    "options", [{"tags": ["a"]}, {"tags": {"a": 1}}, {"task": ""}, {"task": {}}, {"store": 1}]
)
def test_bad_options_are_bad_input(options):
    with pytest.raises(tracegym.InputError):
        tracegym.episode(**options)
