"""A deleted run's text is in none of the store's files."""

import sqlite3
from contextlib import closing

import pytest

from tests.recorders.samples import begin, investigation, play, run, run_python, step
from tests.recorders.test_traces_command import as_json, traces
from tracegym import InputError, Store, Task, ToolResult, TracegymError, TracegymWarning
from tracegym.core.episode import open_recorder


def secret(id="SECRET-run"):
    """Short, shared and page-spanning text, beside messages that another run has too."""
    steps = [*investigation().steps, step("SECRET"), step("SECRET " * 20), step("SECRET " * 3000)]
    return investigation(
        id,
        task=Task(id="SECRET-task", prompt="SECRET " * 30),
        steps=steps,
        tool_results=[ToolResult(name="read", content="SECRET " * 40)],
        status="paused",
        resume_keys=["SECRET-key"],
    )


def holders(folder):
    """Asked in another process: closing a descriptor here would drop SQLite's locks."""
    script = "print(*(each.name for each in Path(argv[1]).iterdir() if b'SECRET' in each.read_bytes()))"
    return run_python(script, folder).split()


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "t.db") as store:
        play(store, investigation("before"), secret(), investigation("after"))
        yield store


def test_the_text_goes_although_other_connections_are_open_and_other_runs_stay_whole(store, tmp_path):
    with Store(store.path) as other, closing(sqlite3.connect(store.path)) as foreign:
        # As SQLite builds that do not zero freed pages leave them.
        foreign.executescript(
            "PRAGMA secure_delete = 0; CREATE TABLE old AS SELECT * FROM shared; DROP TABLE old;"
            "PRAGMA wal_checkpoint"
        )
        begin(other, run("live", started_at=2e9))
        store.score("SECRET-task", 0, answer="SECRET label")
        assert sorted(holders(tmp_path)) == ["t.db", "t.db-wal"]
        assert store.delete("SECRET-run") == 1
        assert holders(tmp_path) == []
        other.episode_end(run("live", started_at=2e9))
        assert other.resume("SECRET-key") is None
        expected = [investigation("before"), investigation("after"), run("live", started_at=2e9)]
        assert list(other.trajectories()) == expected


def test_a_reader_that_holds_the_old_pages_is_reported_and_scrub_finishes(store, tmp_path, monkeypatch):
    monkeypatch.setattr("tracegym.recorders.sqlite.connection.BUSY_TIMEOUT", 0.01)
    store.close()
    with closing(sqlite3.connect(store.path)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM steps")
        with pytest.raises(TracegymError, match=r"text may still be in .*--scrub"):
            store.delete(task="SECRET-task")
        reader.rollback()
        assert len(store) == 2 and holders(tmp_path)
        assert as_json("delete", "--scrub", "--store", store.path) == {"deleted": 0}
        assert holders(tmp_path) == []


def test_an_unknown_id_or_a_live_run_stops_the_whole_deletion(store):
    begin(store, run("live"))
    for ids, cause in (["before", "bef"], "'bef'"), (["before", "live"], "still being"), ([], "nothing to"):
        with pytest.raises(InputError, match=cause):
            store.delete(*ids)
    assert len(store) == 4


def test_neither_a_late_score_nor_a_merge_brings_a_deleted_run_back(store, tmp_path):
    with Store(tmp_path / "copy.db") as copy:
        copy.merge(store.path)
    store.delete("SECRET-run")
    with pytest.warns(TracegymWarning, match="was deleted"):
        store.episode_end(secret())
    assert store.merge(copy.path).deleted == 1
    assert len(store) == 2


def test_the_command_takes_listed_ids_and_tasks(store):
    play(store, run("ab" * 16))
    assert as_json("delete", "ab" * 6, "before", "--task", "alert-7", "--store", store.path) == {"deleted": 3}
    assert list(store.trajectories()) == [secret()]


def test_a_jsonl_trace_is_refused_with_the_way_to_do_it(tmp_path):
    play(open_recorder(tmp_path / "t.jsonl"), run("a"))
    result = traces("delete", "a", "--store", tmp_path / "t.jsonl")
    assert result.exit_code == 2 and "traces merge" in result.stderr and "text stays" in result.stderr


def test_deleting_a_run_names_the_task_whose_rollouts_repeat_its_text(store, tmp_path):
    task = secret().task.model_copy(update={"split": "test", "recorded_in": "SECRET-run"})
    store.add(investigation("rollout", task=task))
    with pytest.warns(TracegymWarning, match="delete by --task: 'SECRET-task'"):
        assert store.delete("SECRET-run") == 1
    assert store.delete(task="SECRET-task") == 1
    assert holders(tmp_path) == []
