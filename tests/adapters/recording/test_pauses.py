"""A run that waits for a person, and its resumption, are one trajectory in every framework."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tracegym
from tests.adapters.recording.pausing import (
    APPS,
    LOOP,
    AutoGenSwarm,
    LoneAgent,
    Middleware,
    StrandsAgent,
    stores_of,
)

every_app = pytest.mark.parametrize("kind", APPS)
every_framework = pytest.mark.parametrize("kind", [Middleware, AutoGenSwarm, StrandsAgent])


def assert_whole(run):
    assert (run.status, run.answer, run.error, run.resume_keys) == ("done", "Sold.", None, [])
    assert run.task.prompt == "Sell tea."
    assert [[call.id for call in step.output.tool_calls] for step in run.steps] == [["a"], ["b"], ["c"], []]
    assert [result.call_id for result in run.tool_results] == ["a", "b", "c"]


@every_app
def test_the_same_object_resumes_twice(kind, url, stored):
    app = kind(url)
    app.start()
    [first] = stored()
    assert (first.status, first.answer, len(first.steps)) == ("paused", None, 2)
    app.resume()
    [second] = stored()
    assert (second.status, second.steps[:2], len(second.steps)) == ("paused", first.steps, 3)
    assert app.resume() == "Sold."
    [run] = stored()
    assert (run.id, run.task, run.started_at) == (first.id, first.task, first.started_at)
    assert_whole(run)


@pytest.mark.heavy
def test_another_process_resumes_in_both_kinds_of_store(url, stored):
    for kind in APPS:
        kind(url, stores=stores_of(kind)).start()
    ids = [stored(stores_of(kind)[0])[0].id for kind in APPS]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, "-m", "tests.adapters.recording.pausing", url]
    other = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert other.returncode == 0 and "TracegymWarning" not in other.stderr, other.stderr
    for kind, id in zip(APPS, ids, strict=True):
        database, lines = stores_of(kind)
        assert [(run.id, run.status, len(run.steps)) for run in stored(database)] == [(id, "paused", 3)]
        kind(url, stores=stores_of(kind)).resume()
        [run] = stored(database)
        assert_whole(run)
        assert stored(lines) == [run]


@pytest.mark.heavy
@every_app
def test_two_pauses_with_one_prompt_stay_apart(kind, url, stored):
    one, two = kind(url, "one"), kind(url, "two")
    one.start()
    two.start()
    # Two lone agents save the very same state, so only the object itself knows its pause.
    (one if kind is LoneAgent else kind(url, "one")).resume()
    assert [len(run.steps) for run in stored()] == [3, 2]


def test_equal_saved_states_of_lone_agents_are_told_apart_by_their_tasks(url, stored):
    for name in ("one", "two"):
        with tracegym.episode(task=name):
            LoneAgent(url, name).start()
    with tracegym.episode(task="one"):
        LoneAgent(url, "one").resume()
    assert [(run.task.id, len(run.steps)) for run in stored()] == [("one", 3), ("two", 2)]


@pytest.mark.heavy
@every_app
def test_a_resumption_of_an_unrecorded_run_is_a_trajectory_of_its_own(kind, url, stored):
    kind(url, "other").start("Sell coffee.")
    kind(url, stores=()).start()
    app = kind(url)
    app.resume()
    assert app.resume() == "Sold."
    other, own = stored()
    assert (other.status, len(other.steps), own.status, len(own.steps)) == ("paused", 2, "done", 2)


@every_framework
def test_a_pause_in_one_block_goes_on_in_a_later_one_and_outside_any(kind, url, stored):
    with tracegym.episode(task="ticket-42", tags={"queue": "shop"}) as first:
        kind(url).start()
    with tracegym.episode(task="ticket-42", tags={"by": "ann"}) as second:
        kind(url).resume()
        second.score(0.5)
    kind(url).resume()
    [run] = stored()
    assert_whole(run)
    assert run.id == first.id == second.id
    assert (run.task.id, run.tags, run.score.outcome) == ("ticket-42", {"queue": "shop", "by": "ann"}, 0.5)
    first.score(1.0)
    [run] = stored()
    assert_whole(run)
    assert run.solved


@every_framework
def test_a_pause_and_its_resumption_in_one_block(kind, url, stored):
    with tracegym.episode(task="ticket-42"):
        app = kind(url)
        app.start(), app.resume(), app.resume()
    [run] = stored()
    assert_whole(run)


def test_a_block_names_a_run_that_had_no_name_and_never_renames_one(url, stored):
    app = Middleware(url)
    app.start()
    with tracegym.episode(task="first"):
        app.resume()
    with pytest.warns(tracegym.TracegymWarning, match="keeps that id"), tracegym.episode(task="second"):
        app.resume()
    [run] = stored()
    assert (run.task.id, run.task.prompt) == ("first", "Sell tea.")


def test_an_id_that_was_read_before_the_resumption_is_reported(url, stored):
    app = Middleware(url)
    app.start()
    with tracegym.episode() as episode:
        early = episode.id
        with pytest.warns(tracegym.TracegymWarning, match=f"episode.id was {early}"):
            app.resume()
    assert [run.id for run in stored()] == [episode.id]


def test_a_block_is_paused_until_each_of_its_runs_has_gone_on(url, stored):
    apps = Middleware(url), StrandsAgent(url)
    with pytest.raises(KeyError), tracegym.episode(task="both"):
        for app in apps:
            app.start()
        raise KeyError("the app's own way to leave")
    for app, status in zip(apps, ["paused", "done"], strict=True):
        app.resume(), app.resume()
        assert [run.status for run in stored()] == [status]
    assert len(stored()[0].steps) == 8


def test_a_block_that_holds_another_run_leaves_the_resumption_to_its_trajectory(url, stored):
    app = Middleware(url)
    app.start()
    with tracegym.episode(task="later"):
        StrandsAgent(url).start()
        app.resume()
    assert [(run.task.id == "later", len(run.steps)) for run in stored()] == [(False, 3), (True, 2)]


@pytest.mark.parametrize("late", ["late.db", "late.jsonl"])
def test_a_store_that_missed_a_part_gets_the_whole_trajectory(late, url, stored):
    Middleware(url, stores=("traces.db", late)).start()
    Middleware(url).resume()
    with tracegym.episode("new.db"):
        Middleware(url, stores=("traces.db", late)).resume()
    [run] = stored()
    assert_whole(run)
    assert stored("new.db") == [run]
    assert stored(late) == [run]


@pytest.mark.parametrize(
    ("kind", "wrong", "error"),
    [
        (AutoGenSwarm, lambda app: app.start("Yes."), ValueError),
        (
            StrandsAgent,
            lambda app: app.start([{"interruptResponse": {"interruptId": "x", "response": 1}}]),
            KeyError,
        ),
    ],
)
def test_a_resumption_that_is_refused_can_be_tried_again(kind, wrong, error, url, stored):
    app = kind(url)
    app.start()
    with pytest.raises(error):
        wrong(app)
    assert [run.status for run in stored()] == ["paused"]
    app = kind(url)
    app.resume(), app.resume()
    [run] = stored()
    assert_whole(run)


@pytest.mark.parametrize("kind", [LoneAgent, AutoGenSwarm])
def test_a_run_after_a_reset_is_new(kind, url, stored):
    app = kind(url)
    app.start()
    LOOP.run_until_complete(app.agent.on_reset(None) if kind is LoneAgent else app.agent.reset())
    app.start(), app.resume(), app.resume()
    left, run = stored()
    assert (left.status, len(left.steps)) == ("paused", 2)
    assert_whole(run)
