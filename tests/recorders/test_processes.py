"""Writers that are killed, that fork, and that work at the same time."""

import os
import sqlite3
from contextlib import ExitStack, closing

import pytest

from tests.recorders.samples import begin, investigation, run, run_python, start_python
from tracegym import Store
from tracegym.recorders.sqlite import schema
from tracegym.recorders.traces import open_traces

pytestmark = pytest.mark.heavy

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

WAITS = """
    from tracegym.core.episode import open_recorder
    recorder = open_recorder(argv[1])
    begin(recorder, investigation())
    print("ready", flush=True)
    input()
"""


def statuses(path):
    with open_traces(path) as traces:
        found = [each.status for each in traces.trajectories()]
        assert found == [each.status for each in traces.summaries()]
        for status in "running", "interrupted":
            listed = len(traces.summaries(status=status))
            assert listed == found.count(status) == traces.stats().statuses.get(status, 0)
        return found


def test_a_killed_run_keeps_its_steps_and_is_interrupted_at_once(path):
    with start_python(WAITS, path) as process:
        assert process.stdout.readline() == "ready\n"
        assert statuses(path) == ["running" if path.suffix == ".db" else "interrupted"]
        process.kill()
    assert statuses(path) == ["interrupted"]
    [found] = open_traces(path).trajectories()
    assert (found.steps, found.tool_results) == (investigation().steps, investigation().tool_results)


def test_the_next_writer_clears_up_after_a_killed_one_and_leaves_live_ones(tmp_path):
    with Store(tmp_path / "t.db") as live, Store(tmp_path / "t.db") as later:
        begin(live, run("live", started_at=2e9))
        with start_python(WAITS, live.path) as process:
            process.stdout.readline()
            process.kill()
        begin(later, run("later", started_at=3e9))
        assert statuses(live.path) == ["interrupted", "running", "running"]
    assert statuses(live.path) == ["interrupted"] * 3
    assert list(tmp_path.iterdir()) == [tmp_path / "t.db"]


def test_a_run_is_live_through_a_link_but_not_in_a_copy(tmp_path):
    with Store(tmp_path / "here" / "t.db") as store:
        begin(store, run("a"))
        (tmp_path / "link.db").symlink_to(store.path)
        run_python("import shutil; shutil.copytree(*argv[1:])", tmp_path / "here", tmp_path / "copy")
        assert statuses(tmp_path / "copy" / "t.db") == ["interrupted"]
        assert statuses(tmp_path / "link.db") == ["running"]


def test_a_writers_name_in_the_store_cannot_reach_another_file(tmp_path):
    with Store(tmp_path / "t.db") as store:
        begin(store, run("a"))
    (tmp_path / "t.db-live-").mkdir()
    (tmp_path / "keep").touch()
    with closing(sqlite3.connect(store.path)) as connection, connection:
        connection.execute("UPDATE trajectories SET writer = '/../keep'")
    with Store(store.path) as store:
        begin(store, run("b"))
    assert (tmp_path / "keep").exists()


@forks
def test_a_surviving_child_does_not_keep_its_killed_parents_run_alive(tmp_path):
    script = """
        import os, sys
        store = Store(argv[1])
        begin(store, run("parent"))
        if os.fork() == 0:
            begin(store, run("child"))
            print("ready", flush=True)
        sys.stdin.read()
    """
    with start_python(script, tmp_path / "t.db") as process:
        assert process.stdout.readline() == "ready\n"
        assert statuses(tmp_path / "t.db") == ["running", "running"]
        process.kill()
        process.wait()
        assert statuses(tmp_path / "t.db") == ["interrupted", "running"]
        process.stdin.close()
        process.stdout.read()  # ends when the child has


@forks
def test_a_child_that_closes_the_store_leaves_its_parents_run_alive(tmp_path):
    script = """
        import os
        store = Store(argv[1])
        begin(store, run("parent"))
        if os.fork() == 0:
            store.close()
            raise SystemExit
        os.wait()
        print(store.get("parent").status)
    """
    assert run_python(script, tmp_path / "t.db") == "running\n"


@forks
def test_threads_and_forked_children_write_through_one_recorder(path):
    script = """
        import os, threading
        from tracegym.core.episode import open_recorder
        recorder = open_recorder(argv[1])
        def work(name):
            play(recorder, *(investigation(f"{name}-{number}") for number in range(10)))
        threads = [threading.Thread(target=work, args=[f"thread{number}"]) for number in range(3)]
        for thread in threads:
            thread.start()
        for number in range(3):
            if os.fork() == 0:
                work(f"child{number}")
                os._exit(0)
        for thread in threads:
            thread.join()
        assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
    """
    run_python(script, path)
    found = list(open_traces(path).trajectories())
    assert len(found) == 60
    assert found == [investigation(each.id) for each in found]


def test_processes_create_migrate_and_write_at_the_same_moment(tmp_path, monkeypatch):
    script = """
        import sys
        from tracegym.core.episode import open_recorder
        from tracegym.recorders.sqlite import schema
        schema.MIGRATIONS["add_notes"] = ("ALTER TABLE trajectories ADD notes",)
        print("ready", flush=True)
        for line in sys.stdin:
            play(open_recorder(line.strip()), investigation(argv[1]))
            print("written", flush=True)
    """
    Store(tmp_path / "old.db").close()
    paths = [tmp_path / name for name in ("old.db", "a.db", "b.db", "c.db", "a.jsonl")]
    with ExitStack() as stack:
        processes = [stack.enter_context(start_python(script, name)) for name in "xyz"]
        assert [each.stdout.readline() for each in processes] == ["ready\n"] * 3
        for path in paths:
            for each in processes:
                print(path, file=each.stdin, flush=True)
            assert [each.stdout.readline() for each in processes] == ["written\n"] * 3
    monkeypatch.setitem(schema.MIGRATIONS, "add_notes", ())
    for path in paths:
        found = sorted(open_traces(path).trajectories(), key=lambda each: each.id)
        assert found == [investigation(name) for name in "xyz"]


@forks
@pytest.mark.filterwarnings("ignore:.*is cut off")
def test_a_step_that_met_a_full_disk_spoils_no_later_one(path):
    script = """
        import os, resource
        from tracegym import TracegymError
        from tracegym.core.episode import open_recorder
        recorder, whole = open_recorder(argv[1]), investigation()
        begin(recorder, investigation(steps=[]))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(argv[1]) + 50, limits[1]))
        try:
            recorder.step(whole.id, 0, whole.steps[0])
        except (OSError, TracegymError):
            print("failed")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        recorder.step(whole.id, 1, whole.steps[1])
        recorder.episode_end(whole)
    """
    assert run_python(script, path) == "failed\n"
    assert list(open_traces(path).trajectories()) == [investigation()]
