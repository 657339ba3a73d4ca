"""Labels, adding and paging in the SQLite store."""

import sqlite3
from contextlib import closing

import pytest

from tests.recorders.samples import begin, investigation, play, run, step
from tracegym import InputError, Score, Store, Task, TracegymWarning, Trajectory
from tracegym.core.episode import Episode, Sink
from tracegym.recorders.sqlite import reader


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "new folder" / "a?b#c%20.db") as store:
        yield store


def test_a_new_store_is_empty_in_wal_mode_and_leaves_one_file(store):
    assert store and len(store) == 0 and list(store.trajectories()) == []
    play(store, run("a"))
    store.close()
    assert [each.name for each in store.path.parent.iterdir()] == ["a?b#c%20.db"]
    with closing(sqlite3.connect(store.path)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_a_label_goes_to_one_trajectory_or_to_all_of_a_task_and_can_be_corrected(store):
    play(store, run("a", task=Task(id="42")), run("b", task=Task(id="42")), run("c"))
    assert store.score("42", 1.0, answer="benign") == 2
    assert store.score("b", False, answer="") == 1
    scores = [each.score for each in store.trajectories()]
    assert scores == [Score(outcome=1, answer="benign"), Score(outcome=0), None]
    assert (store.stats().scored, store.stats().solved) == (2, 1)


def test_a_label_keeps_the_reward_components(store):
    store.add(investigation())
    store.score("alert-7", 0)
    assert store.get("case-1").score == investigation().score.model_copy(update={"outcome": 0})


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        (("nobody", 1), "no task or trajectory with the id 'nobody'"),
        (("case", 1), "Give a whole id"),
        (("case-1", float("nan")), "finite"),
        (("case-1", "good"), "Give a number"),
        (("case-1", 0, 5), "answer"),
    ],
)
def test_a_bad_label_changes_nothing(store, label, cause):
    store.add(investigation())
    with pytest.raises(InputError, match=cause):
        store.score(*label)
    assert store.get("case-1") == investigation()


def test_a_label_given_during_a_run_outlasts_an_unscored_end(store):
    episode = Episode(Sink(store), "t")
    store.score("t", 1, answer="benign")
    episode.finish()
    assert store.get(episode.id).score == Score(outcome=1, answer="benign")
    assert store.summaries()[0].outcome == 1


def test_the_later_of_a_label_and_a_score_counts_and_repeating_the_end_is_not_later(store):
    episode = Episode(Sink(store), "t")
    episode.score(0.25)
    episode.finish()
    store.score("t", 1)
    episode.set_answer("late")
    assert store.get(episode.id).score.outcome == 1
    episode.score(0.5)
    assert store.get(episode.id).score.outcome == store.summaries()[0].outcome == 0.5


def test_adding_again_does_nothing_and_a_different_trajectory_is_refused(store):
    store.add(investigation())
    store.score("case-1", 0)
    store.add(investigation())
    with pytest.raises(InputError, match="different trajectory"):
        store.add(investigation(answer="other"))
    assert [(each.answer, each.score.outcome) for each in store.trajectories()] == [("benign", 0)]


def test_an_unfinished_trajectory_that_is_added_is_interrupted(store):
    store.add(run("a", status="running"))
    store.add(run("a", status="running"))
    assert [each.status for each in store.trajectories()] == ["interrupted"]


def test_a_step_cannot_be_written_over(store):
    begin(store, run("a"))
    with pytest.raises(InputError, match=r"steps\[0\] already"):
        store.step("a", 0, step("other"))
    assert store.get("a").steps == run("a").steps


def test_a_head_that_could_not_be_read_back_is_not_written(store):
    with pytest.raises(ValueError, match="answer"):
        store.add(run("a").model_copy(update={"answer": 5}))
    assert len(store) == 0


@pytest.mark.heavy
def test_reading_spans_pages_and_ends_although_the_loop_adds(store):
    ids = [f"run-{number}" for number in range(300)]
    for id in ids:
        store.add(run(id, steps=[]))
    seen = []
    for trajectory in store.trajectories(scored=False):
        seen.append(trajectory.id)
        store.score(trajectory.id, 1)
        store.add(run(f"copy of {trajectory.id}", steps=[]))
    assert seen == ids


def test_a_page_of_30000_trajectories_needs_no_scan(store):
    with closing(sqlite3.connect(store.path)) as connection:
        connection.execute(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 30000) "
            "INSERT INTO trajectories (id, task, status, origin, started_at, head) "
            "SELECT i, i / 8, iif(i % 1000, 'done', 'interrupted'), 'recorded', i, '{}' FROM n"
        )
        thousands_of_instructions = []
        connection.set_progress_handler(lambda: thousands_of_instructions.append(1), 1000)
        for filters in (
            {},
            {"newest_first": True},
            {"after": (29000.0, 29000), "last": 30000},
            {"task": "3000"},
            {"task": "3001", "status": "done"},
            {"status": "done", "newest_first": True},
            {"status": "done", "after": (29000.0, 29000), "last": 30000},
            {"status": "interrupted"},
        ):
            asked = {"task": None, "status": None, "scored": None, "limit": 8} | filters
            assert len(reader.list_page(connection, ["gone"], **asked)) == 8
        assert reader.writers(connection) == []
        assert reader.ids_from(connection, "29999") == ["29999"]
    assert len(thousands_of_instructions) < 30  # one scan takes more than this alone


def test_a_score_on_another_scale_is_kept_with_a_warning(tmp_path):
    with Store(tmp_path / "traces.db") as store:
        store.add(Trajectory(id="run", status="done"))
        with pytest.warns(TracegymWarning, match="outside 0 to 1"):
            store.score("run", 4)
        assert store.get("run").score.outcome == 4
