"""Stores from several machines merge without duplicates."""

import json
import time
from itertools import permutations

import pytest

from tests.recorders.samples import begin, investigation, play, run, step
from tests.recorders.test_store_files import VERSION_1, contents, frozen_runs, sql
from tests.recorders.test_traces_command import as_json, traces
from tracegym import Score, Store, Task, ToolResult
from tracegym.core.episode import open_recorder
from tracegym.recorders.sqlite.merging import Merged

PAUSED = run("a", status="paused", resume_keys=["k"], ended_at=5.0)
DONE = run("a", steps=[step("a"), step("b")], answer="benign", ended_at=9.0)


@pytest.fixture
def made(tmp_path):
    def make(name, *runs, **label):
        with Store(tmp_path / name) as store:
            play(store, *runs)
            if label:
                store.score(runs[0].id, **label)
        return store.path

    return make


def in_every_order(folder, *sources):
    """The trajectories, which must not depend on the order, nor change when it is all merged again."""
    results = []
    for number, order in enumerate(permutations(sources)):
        with Store(folder / f"merged-{number}.db") as store:
            assert store.merge(*order).conflicts == []
            results.append(list(store.trajectories()))
            again = store.merge(*order)
            assert again == Merged(unchanged=again.unchanged) and list(store.trajectories()) == results[0]
            assert [each.outcome for each in store.summaries()] == [
                each.score and each.score.outcome for each in results[0]
            ]
    return results[0]


def test_old_stores_and_traces_merge_whole_and_are_left_as_they_were(tmp_path, made):
    (folder := tmp_path / "sources").mkdir()
    sql(folder / "old.db", (VERSION_1 / "store.sql").read_text("utf-8"))
    play(open_recorder(folder / "t.jsonl"), investigation(), run("new", started_at=2e9))
    made("sources/other.db", run("new", started_at=2e9))
    before = contents(folder)
    found = in_every_order(tmp_path, *folder.iterdir())
    assert found == [*frozen_runs(Score(outcome=0, answer="bad")), run("new", started_at=2e9)]
    assert contents(folder) == before and len(list(folder.iterdir())) == 3


def test_labels_count_in_the_order_in_which_they_were_given(tmp_path, made):
    sources = [
        made("1.db", DONE, answer="benign"),
        made("2.db", DONE, answer="bad"),
        made("3.db", DONE, outcome=0.5),
    ]
    assert in_every_order(tmp_path, *sources)[0].score == Score(outcome=0.5, answer="bad")


def test_a_correction_wins_over_a_label_from_a_fast_clock(tmp_path, made, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 9e9)
        source = made("fast.db", DONE, outcome=1)
    with Store(tmp_path / "t.db") as store:
        store.merge(source)
        store.score("a", 0)
        assert store.merge(source) == Merged(unchanged=1) and store.get("a").score.outcome == 0


def test_a_run_ends_up_finished_with_the_label_that_it_got_while_paused(tmp_path, made):
    with Store(tmp_path / "live.db") as live:
        begin(live, run("a", steps=[]))
        sources = [live.path, made("paused.db", PAUSED, answer="benign"), made("done.db", DONE)]
        found = in_every_order(tmp_path, *sources)
    assert found == [DONE.model_copy(update={"score": Score(outcome=1, answer="benign")})]
    with Store(tmp_path / "merged-0.db") as store:
        assert store.resume("k") is None


def test_a_score_at_the_end_corrects_a_label_from_before_it(tmp_path, made):
    scored = DONE.model_copy(update={"score": Score(outcome=0.5), "ended_at": 9e9})
    sources = made("paused.db", PAUSED, answer="benign"), made("done.db", scored), made("bare.db", PAUSED)
    assert in_every_order(tmp_path, *sources)[0].score == Score(outcome=0.5, answer="benign")


def test_a_merged_pause_can_be_resumed_and_merging_again_does_not_pause_it(tmp_path, made):
    source = made("paused.db", PAUSED)
    with Store(tmp_path / "t.db") as store:
        store.merge(source)
        assert store.resume("k").steps == PAUSED.steps
        assert store.merge(source, store.path) == Merged(unchanged=2)
        assert store.get("a").status == "running"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"steps": [step("a"), step("other")]}, "differ at step 2"),
        ({"answer": "bad"}, "ended differently"),
        ({"status": "interrupted", "steps": [*DONE.steps, step("c")]}, "ended differently"),
        ({"steps": [], "tool_results": [ToolResult(name="f", content="")]}, "that the other lacks"),
        ({"task": Task(id="other")}, "different tasks"),
        ({"score": Score(outcome=0)}, "scored differently"),
    ],
)
def test_a_conflict_is_reported_and_the_rest_is_merged(made, change, reason):
    ours = DONE.model_copy(update={"task": Task(id="t"), "score": Score(outcome=1)})
    source, path = made("other.db", ours.model_copy(update=change), run("b")), made("t.db", ours)
    result = traces("merge", source, "--store", path, "--json")
    [conflict] = json.loads(result.stdout)["conflicts"]
    assert (result.exit_code, conflict["id"], conflict["source"]) == (1, "a", str(source))
    assert reason in conflict["reason"] and reason in traces("merge", source, "--store", path).stdout
    assert list(Store(path).trajectories()) == [ours, run("b")]


def test_a_wrong_source_is_refused_before_anything_is_written(tmp_path, made):
    source, path = made("good.db", DONE), tmp_path / "t.db"
    (tmp_path / "notes.txt").write_text("my notes")
    for wrong in "absent.db", "notes.txt":
        assert traces("merge", source, tmp_path / wrong, "--store", path).exit_code == 2
        assert not path.exists()
        assert traces("merge", source, tmp_path / wrong, "--store", made("kept.db")).exit_code == 2
        assert len(Store(tmp_path / "kept.db")) == 0
    assert as_json("merge", source, source, "--store", path) == Merged(added=1, unchanged=1).model_dump()


def test_no_store_is_made_under_the_name_of_a_jsonl_trace(tmp_path):
    Store(tmp_path / "a.db").close()
    done = traces("merge", tmp_path / "a.db", "--store", tmp_path / "all.jsonl")
    assert (done.exit_code, "--store all.db" in done.stderr) == (2, True)
    assert not (tmp_path / "all.jsonl").exists()
