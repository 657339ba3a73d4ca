"""A locked store holds nobody up, and gets what it missed."""

import fcntl
import os
import sqlite3
import threading
from contextlib import closing, contextmanager

import pytest

from tests.recorders.samples import begin, investigation, play, run, run_python, start_python, step
from tracegym import Score, Store, TracegymError, TracegymWarning
from tracegym.core.episode import open_recorder
from tracegym.core.system import locks
from tracegym.recorders.locking import RECORDING_TIMEOUT
from tracegym.recorders.traces import open_read_only, open_traces


@pytest.fixture
def file(tmp_path):
    Store(tmp_path / "t.db").close()
    return tmp_path / "t.db"


@pytest.fixture
def waits(monkeypatch):
    """How long this thread was ready to wait, each time that it found a lock taken."""
    found, attempts, thread = [], locks.attempts, threading.current_thread()

    def counted(seconds):
        for number, _ in enumerate(attempts(seconds)):
            if number == 1 and threading.current_thread() is thread:
                found.append(seconds)
            yield

    monkeypatch.setattr(locks, "attempts", counted)
    return found


@contextmanager
def locked(file, how="BEGIN IMMEDIATE"):
    with closing(sqlite3.connect(file, isolation_level=None)) as rival:
        rival.executescript(how)
        yield


def wait_for_the_thread():
    while waiters := [each for each in threading.enumerate() if each.name == "tracegym-backlog"]:
        waiters[0].join(60)
        assert not waiters[0].is_alive()


def read(file):
    with open_traces(file) as traces:
        return list(traces.trajectories())


def rows(file):
    with closing(sqlite3.connect(file)) as connection:
        return connection.execute("SELECT id, status, model_turns, tool_calls FROM trajectories").fetchall()


def test_runs_wait_once_and_arrive_with_nobodys_help(file, waits, no_warning):
    whole = investigation()
    with Store(file) as store:
        begin(store, investigation(steps=whole.steps[:1], tool_results=[]))
        with locked(file):
            store.step(whole.id, 1, whole.steps[1])
            store.episode_end(whole)
            with Store(file) as other:
                play(other, investigation("other", started_at=2e9))
        assert waits == [RECORDING_TIMEOUT]
        wait_for_the_thread()
        assert rows(file) == [("case-1", "done", 2, 2), ("other", "done", 2, 2)]
    assert read(file) == [whole, investigation("other", started_at=2e9)]
    assert list(file.parent.iterdir()) == [file]


def test_a_store_that_cannot_even_be_read_opens_and_takes_runs(file, waits, no_warning):
    with locked(file, "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE"):
        play(open_recorder(file), investigation())
    assert waits == [RECORDING_TIMEOUT] * 2
    assert read(file) == [investigation()]


def test_a_run_goes_on_after_each_of_several_locks(file, no_warning):
    whole = investigation(steps=investigation().steps * 3)
    with Store(file) as store:
        with locked(file):
            begin(store, investigation(steps=[]))
        for index, each in enumerate(whole.steps):
            with locked(file, "BEGIN IMMEDIATE" if index % 2 else ""):
                store.step(whole.id, index, each)
            wait_for_the_thread()
            so_far = store.get(whole.id)
            assert (so_far.status, so_far.steps) == ("running", whole.steps[: index + 1])
        store.episode_end(whole)
        assert store.get(whole.id) == whole


@pytest.mark.parametrize("opener", [open_traces, open_read_only])
def test_what_a_dead_process_could_not_write_arrives_when_the_store_is_opened(file, opener, no_warning):
    script = """
        store = Store(argv[1])
        play(store, investigation())
        begin(store, run("cut", started_at=2e9))
        print("ready", flush=True)
        input()
    """
    with locked(file), start_python(script, file) as process:
        assert process.stdout.readline() == "ready\n"
        process.kill()
    with closing(opener(file)) as traces:
        assert (len(traces), traces.has("cut")) == (2, True)
        assert list(traces.trajectories()) == [
            investigation(),
            run("cut", started_at=2e9, status="interrupted"),
        ]


def test_a_program_ends_while_the_store_is_locked_and_a_reader_is_told(file):
    with locked(file):
        run_python("play(Store(argv[1]), run('a'))", file)
        with pytest.warns(TracegymWarning, match="is locked, so its latest runs wait"):
            open_read_only(file).close()
    assert len(Store(file)) == 1


@pytest.mark.parametrize("paused_before", [True, False])
def test_a_run_is_resumed_once_while_the_store_is_locked(file, paused_before, no_warning):
    paused = run("a", status="paused", resume_keys=["thread"], ended_at=5.0)
    first, second = Store(file), Store(file)
    if paused_before:
        play(first, paused)
    with locked(file):
        if not paused_before:
            play(first, paused)
        assert second.resume("thread").steps == paused.steps
        first.episode_end(paused.model_copy(update={"score": Score(outcome=1)}))
        assert first.resume("thread") is None
        second.step("a", 1, step("b"))
        second.episode_end(run("a", steps=[step("a"), step("b")]))
    assert read(file) == [run("a", steps=[step("a"), step("b")], score=Score(outcome=1))]


def test_a_backlog_that_is_written_twice_changes_nothing(file, no_warning):
    pending, store = file.with_name("t.db-pending"), Store(file)
    again = run("a", status="paused", resume_keys=["next"], ended_at=9.0, steps=[step("a"), step("b")])
    with locked(file):
        play(store, run("a", status="paused", resume_keys=["thread"], ended_at=5.0))
        store.resume("thread")
        store.episode_end(again)
        lines = pending.read_bytes()
    wait_for_the_thread()
    file.with_name("t.db-pending-taken").write_bytes(lines)
    assert read(file) == [again]
    assert store.resume("next").id == "a"


def test_a_deletion_covers_the_runs_that_waited(file, monkeypatch):
    monkeypatch.setattr("tracegym.recorders.sqlite.connection.BUSY_TIMEOUT", 0.01)
    with Store(file) as store:
        with locked(file):
            play(store, run("unmistakable"))
            with pytest.raises(TracegymError, match="stayed locked"):
                store.delete("unmistakable")
        monkeypatch.undo()
        assert store.delete("unmistakable") == 1
        wait_for_the_thread()
    assert not any(b"unmistakable" in each.read_bytes() for each in file.parent.iterdir())


def test_a_locked_trace_is_appended_to_all_the_same(tmp_path, waits):
    recorder = open_recorder(tmp_path / "t.jsonl")
    with recorder.path.open() as rival:
        fcntl.flock(rival, fcntl.LOCK_EX)
        play(recorder, investigation(), run("a", status="paused", resume_keys=["thread"], ended_at=5.0))
        assert recorder.resume("thread").id == "a"
    assert (waits, read(recorder.path)[1]) == ([RECORDING_TIMEOUT], investigation())


def test_the_disk_is_synced_once_at_a_runs_end(path, monkeypatch):
    recorder, syncs = open_recorder(path), []
    if isinstance(recorder, Store):
        recorder._database._connection.set_trace_callback(lambda sql: "= FULL" in sql and syncs.append(sql))
    else:
        monkeypatch.setattr(os, "fsync", syncs.append)
    begin(recorder, investigation())
    assert not syncs
    recorder.episode_end(investigation())
    assert len(syncs) == 1


@pytest.mark.parametrize("shared", [False, True])
def test_every_file_of_a_store_is_its_owners_unless_they_share_it(tmp_path, shared):
    before = os.umask(0o022)
    try:
        tmp_path.chmod(0o755)
        names = [tmp_path / "new/deep" / name for name in ("t.db", "t.jsonl")]
        for name in names:
            open_recorder(name)
            if shared:
                name.chmod(0o660)
        with locked(names[0]):
            store, trace = map(open_recorder, names)
            drafts = [each.draft("a") for each in (store, trace)]
            for draft in drafts:
                draft.add(0, step())
            begin(store, run("a"))
            modes = {each.name: each.stat().st_mode & 0o777 for each in names[0].parent.iterdir()}
    finally:
        os.umask(before)
    assert {name.split("-")[1] for name in modes if "-" in name} == {"wal", "shm", "live", "pending", "draft"}
    assert set(modes.values()) == {0o660 if shared else 0o600}
    assert [each.stat().st_mode & 0o777 for each in names[0].parents[:3]] == [0o700, 0o700, 0o755]
