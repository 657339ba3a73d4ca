"""A training notes itself in its store, and no state of that store keeps it from training."""

import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import tracegym
from tests.stores import in_split, store_of
from tracegym import Store, TracegymWarning
from tracegym.core.settings import SFTSettings
from tracegym.recorders import paths
from tracegym.recorders.sqlite import trainings

pytestmark = pytest.mark.heavy

OLD = Path(__file__).parents[2] / "recorders/version_3/store.sql"
ANY_RUN = {"hold_out": False, "min_score": 0, "epochs": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests import tiny

    return tiny.saved(tmp_path_factory.mktemp("base"))


@pytest.fixture(params=["current", "old"])
def path(request, tmp_path):
    (path := tmp_path / "store/t.db").parent.mkdir()
    if request.param == "current":
        return store_of(path, [in_split("train", 1)])
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.executescript(OLD.read_text("utf-8"))
    return path


@pytest.fixture
def lock(monkeypatch):
    monkeypatch.setattr("tracegym.recorders.sqlite.connection.BUSY_TIMEOUT", 0.05)
    with ExitStack() as stack:

        def take(path):
            other = stack.enter_context(closing(sqlite3.connect(path, isolation_level=None)))
            other.execute("BEGIN IMMEDIATE")
            return other

        yield take


def files(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


def noted(path):
    with Store(path) as store:
        return [(each.status, [*each.history.values()]) for each in trainings.read(store)]


def test_sft_leaves_its_curve_and_no_other_file(model, path, tmp_path):
    [stage] = tracegym.train_sft(model, store=path, out=tmp_path / "out", **ANY_RUN).recipe
    assert [*files(path)] == ["t.db"]
    assert noted(path)[-1] == ("finished", stage.history)


def test_a_dry_run_changes_no_byte(model, path):
    before = files(path)
    assert tracegym.data_report(model, store=path, **ANY_RUN)
    assert files(path) == before


def test_a_read_only_store_trains_unchanged(model, path, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "writable", lambda _: False)  # permissions do not bind root
    before = files(path)
    assert tracegym.train_sft(model, store=path, out=tmp_path / "out", **ANY_RUN).recipe[0].history
    assert files(path) == before


def test_a_locked_store_trains(model, path, tmp_path, lock):
    lock(path)
    with pytest.warns(TracegymWarning, match="cannot be noted .* stayed locked"):
        assert tracegym.train_sft(model, store=path, out=tmp_path / "out", **ANY_RUN).recipe[0].history


def test_a_jsonl_trace_trains_unchanged(model, tmp_path):
    (trace := tmp_path / "store/t.jsonl").parent.mkdir()
    tracegym.export_traces(store_of(tmp_path / "t.db", [in_split("train", 1)]), format="native", out=trace)
    before = files(trace)
    assert tracegym.train_sft(model, store=trace, out=tmp_path / "out").recipe[0].history
    assert files(trace) == before


def test_a_locked_store_is_not_waited_for_at_each_step_and_gets_them_later(tmp_path, lock):
    store = Store(tmp_path / "t.db")
    with trainings.recorded(store, "sft", "m", tmp_path / "a", SFTSettings()) as keep:
        keep("sft", 1, {"loss": 9})
    other = lock(store.path)
    with (
        pytest.warns(TracegymWarning, match="stayed locked"),
        trainings.recorded(store, "sft", "m", tmp_path / "b", SFTSettings()) as keep,
    ):
        other.close()
        keep("sft", 1, {"loss": 2})
        keep("sft", 2, {"loss": 1})
        assert noted(store.path) == [("finished", [{"loss": 9}])]
    assert noted(store.path) == [("finished", [{"loss": 9}]), ("finished", [{"loss": 2}, {"loss": 1}])]


def test_two_trainings_at_once_keep_their_own_curves(tmp_path):
    store = Store(tmp_path / "t.db")
    with trainings.recorded(store, "sft", "m", tmp_path / "a", SFTSettings()) as first:
        first("sft", 1, {"loss": 11})
        with trainings.recorded(store, "sft", "m", tmp_path / "b", SFTSettings()) as second:
            second("sft", 1, {"loss": 21})
            second("sft", 2, {"loss": 22})
            first("sft", 2, {"loss": 12})
    assert noted(store.path) == [
        ("finished", [{"loss": 11}, {"loss": 12}]),
        ("finished", [{"loss": 21}, {"loss": 22}]),
    ]
