"""Files that are not a usable store are refused untouched; old and read-only stores open."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.recorders.samples import investigation, play, run, run_python, step
from tracegym import InputError, Score, Store
from tracegym.core.registry import registry
from tracegym.recorders.jsonl import JsonlRecorder
from tracegym.recorders.sqlite import schema, trainings
from tracegym.recorders.traces import open_traces

VERSION_1 = Path(__file__).with_name("version_1")


def sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def query(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


def filled(path):
    with Store(path) as store:
        store.add(investigation())
    return path


def overwrite(path, at):
    data = bytearray(filled(path).read_bytes())
    data[at : at + 64] = b"\xff" * 64
    path.write_bytes(data)


def crashed(path, mode):
    """Another program's database, with a log that any connection that may write would apply."""
    live = path.with_name("live")
    with closing(sqlite3.connect(live)) as connection:
        connection.executescript(f"PRAGMA journal_mode = {mode}; PRAGMA cache_size = 1; CREATE TABLE t (x)")
        connection.execute("INSERT INTO t VALUES (zeroblob(200000))")
        log = "-wal" if mode == "wal" else "-journal"
        for suffix in "", log:
            shutil.copy(f"{live}{suffix}", f"{path}{suffix}")


WRONG = {
    "text": (lambda path: path.write_text("my notes\n" * 200), "not a store"),
    "one byte": (lambda path: path.write_text("\n"), "not a store"),
    "jsonl": (lambda path: play(JsonlRecorder(path), run("a")), "JSONL trace is read by"),
    "folder": (Path.mkdir, "is a folder"),
    "foreign": (lambda path: sql(path, "CREATE TABLE trajectories (x)"), "another program's"),
    "foreign id": (lambda path: sql(path, "PRAGMA application_id = 5"), "another program's"),
    "foreign wal": (
        lambda path: sql(path, "PRAGMA journal_mode = wal; CREATE TABLE t (x)"),
        "another program",
    ),
    "crashed wal": (lambda path: crashed(path, "wal"), "another program's"),
    "crashed journal": (lambda path: crashed(path, "delete"), "another program's"),
    "newer": (lambda path: sql(filled(path), "PRAGMA user_version = 99"), "version 99.*Upgrade"),
    "cut short": (lambda path: os.truncate(filled(path), 9000), "damaged.*Restore"),
    "bad header": (lambda path: overwrite(path, 0), "damaged"),
    "bad page": (lambda path: overwrite(path, 4096 * 8), "damaged.*Restore"),
}


def contents(folder):
    # A -shm file is SQLite's shared memory, and holds no data.
    return {
        each: each.is_file() and each.read_bytes() for each in folder.rglob("*") if "-shm" not in each.name
    }


@pytest.mark.parametrize("create", [True, False])
@pytest.mark.parametrize("kind", WRONG)
def test_a_file_that_is_not_a_store_is_refused_and_untouched(tmp_path, kind, create):
    make, cause = WRONG[kind]
    make(tmp_path / "t.db")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=cause):
        Store(tmp_path / "t.db", create=create)
    assert contents(tmp_path) == before


def test_without_create_nothing_is_made(tmp_path):
    with pytest.raises(InputError, match="There is no store"):
        Store(tmp_path / "folder" / "t.db", create=False)
    assert contents(tmp_path) == {}
    (tmp_path / "t.db").touch()
    with pytest.raises(InputError, match="empty file"):
        Store(tmp_path / "t.db", create=False)
    assert contents(tmp_path) == {tmp_path / "t.db": b""}
    assert len(Store(tmp_path / "t.db")) == 0


@pytest.mark.parametrize("name", ["file/t.db", "nul\0.db", "x" * 300, "new.jsonl"])
def test_a_path_that_cannot_be_a_store_is_bad_input(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(InputError):
        Store(tmp_path / name)
    assert contents(tmp_path) == {tmp_path / "file": b""}


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE shared SET body = replace(body, 'alerts', 'ALERTS')",
        "DELETE FROM shared",
        "DELETE FROM steps WHERE position = 1",
        "UPDATE steps SET body = '[1]'",
        "UPDATE trajectories SET head = '{'",
        "UPDATE trajectories SET status = 'lost'",
        "DROP TABLE tool_results",
    ],
)
def test_damaged_rows_are_reported_not_misread(tmp_path, damage):
    sql(filled(tmp_path / "t.db"), damage)
    with pytest.raises(InputError, match="is damaged"):
        list(Store(tmp_path / "t.db").trajectories())


@pytest.mark.skipif(not hasattr(os, "seteuid"), reason="needs POSIX permissions")
@pytest.mark.parametrize(("folder_mode", "old"), [(0o555, False), (0o777, False), (0o555, True)])
def test_a_read_only_store_is_read_and_gains_no_files(folder_mode, old):
    script = """
        import os, encodings.unicode_escape
        from tracegym import InputError
        if os.geteuid() == 0:  # permissions do not bind root
            os.setuid(65534)
        store = Store(argv[1])
        assert next(store.trajectories()) == investigation()
        for write in lambda: store.score("case-1", 0), lambda: store.episode_start(run("b")):
            try:
                write()
            except InputError as error:
                print(error)
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if old:
            sql(folder / "t.db", (VERSION_1 / "store.sql").read_text("utf-8"))
        else:
            filled(folder / "t.db")
        (folder / "t.db").chmod(0o444)
        folder.chmod(folder_mode)
        assert run_python(script, folder / "t.db").count("is read-only") == 2
        assert [each.name for each in folder.iterdir()] == ["t.db"]


def frozen_runs(label):
    unfinished = run("cut-short", status="interrupted", started_at=1700000005.0)
    return [investigation(), unfinished, run("labelled", started_at=1700000009.0, score=label)]


def test_a_version_1_store_opens_whole_and_takes_more(tmp_path):
    sql(tmp_path / "t.db", (VERSION_1 / "store.sql").read_text("utf-8"))
    with Store(tmp_path / "t.db", create=False) as store:
        assert repr(list(store.trajectories())) == repr(frozen_runs(Score(outcome=0, answer="bad")))
        play(store, investigation("new"))
        assert store.get("new") == investigation("new")


def test_a_version_2_store_opens_whole_and_takes_metrics(tmp_path):
    sql(tmp_path / "t.db", (VERSION_1.with_name("version_2") / "store.sql").read_text("utf-8"))
    with closing(registry().open_traces(str(tmp_path / "t.db"))) as traces:
        assert traces.metrics() == {}
    with Store(tmp_path / "t.db", create=False) as store:
        assert repr(list(store.trajectories())) == repr(frozen_runs(Score(outcome=0, answer="bad")))
        for number, loss in (1, 0.5), (2, 0.4), (3, 0.3), (2, 0.2):
            trainings.write_metrics(store, "sft", number, {"loss": loss})
        assert store.metrics() == {"sft": {1: {"loss": 0.5}, 2: {"loss": 0.2}}}


def test_a_version_3_store_opens_whole_with_its_metrics(tmp_path):
    sql(tmp_path / "t.db", (VERSION_1.with_name("version_3") / "store.sql").read_text("utf-8"))
    with Store(tmp_path / "t.db", create=False) as store:
        assert repr(list(store.trajectories())) == repr(frozen_runs(Score(outcome=0, answer="bad")))
        assert store.metrics() == {"sft": {1: {"loss": 0.5}, 2: {"loss": 0.25}}}


def test_a_version_4_store_opens_whole_and_takes_a_verifier(tmp_path):
    sql(tmp_path / "t.db", (VERSION_1.with_name("version_4") / "store.sql").read_text("utf-8"))
    runs = frozen_runs(Score(outcome=0, answer="bad"))
    runs[1] = runs[1].model_copy(update={"tags": runs[1].tags | {"training": "left out"}})
    with Store(tmp_path / "t.db", create=False) as store:
        assert (repr(list(store.trajectories())), store.verifier()) == (repr(runs), None)
        store.use_verifier("field:verdict")
        assert (repr(list(store.trajectories())), store.verifier()) == (repr(runs), "field:verdict")


def test_reading_for_a_benchmark_or_a_trainer_does_not_migrate(tmp_path):
    sql(tmp_path / "t.db", (VERSION_1 / "store.sql").read_text("utf-8"))
    before = contents(tmp_path)
    with closing(registry().open_traces(str(tmp_path / "t.db"))) as traces:
        assert list(traces.trajectories()) == frozen_runs(Score(outcome=0, answer="bad"))
    assert contents(tmp_path) == before


def test_a_version_1_jsonl_trace_opens_whole():
    found = list(open_traces(VERSION_1 / "traces.jsonl").trajectories())
    assert repr(found) == repr(frozen_runs(Score(outcome=0, answer="bad")))


def test_an_old_store_migrates_to_the_schema_of_a_new_one(tmp_path):
    sql(tmp_path / "old.db", (VERSION_1 / "store.sql").read_text("utf-8"))
    tables = []
    for name in "old.db", "new.db":
        Store(tmp_path / name).close()
        tables.append(query(tmp_path / name, "SELECT name, sql FROM sqlite_master ORDER BY name"))
    assert tables[0] == tables[1]


def test_migrations_apply_once_by_name_and_all_or_none(tmp_path, monkeypatch):
    path, known = filled(tmp_path / "t.db"), [*schema.MIGRATIONS]
    monkeypatch.setitem(schema.MIGRATIONS, "add_notes", ("ALTER TABLE trajectories ADD notes",))
    monkeypatch.setitem(schema.MIGRATIONS, "faulty", ("DROP TABLE absent",))
    with pytest.raises(InputError):
        Store(path)
    assert query(path, "PRAGMA user_version") == [(len(known),)]
    monkeypatch.delitem(schema.MIGRATIONS, "faulty")
    for _ in range(2):
        assert list(Store(path).trajectories()) == [investigation()]
    assert query(path, "SELECT * FROM migrations") == list(enumerate([*known, "add_notes"], 1))


def test_an_open_store_stops_writing_once_a_newer_version_has_migrated_it(tmp_path):
    with Store(tmp_path / "t.db") as store:
        sql(store.path, "PRAGMA user_version = 99")
        with pytest.raises(InputError, match="Upgrade"):
            store.step("a", 0, step())
