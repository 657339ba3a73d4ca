"""A task keeps its side, and a run stays left out, through redaction, export and import."""

import json
import re
from pathlib import Path

import pytest

import tracegym
from tests.recorders.formats.records import (
    exported_text,
    imported,
    imported_text,
    lines,
    said,
    saved,
    stored,
    user,
)
from tests.recorders.samples import play
from tests.scripted import say
from tests.stores import recording, store_of
from tracegym import Message, Step, Store, Task, Trajectory
from tracegym.core.splits import Splits, is_left_out
from tracegym.recorders.redaction import redacted

FOR_TRAINING = ["openai", "sharegpt", "trl", "trl-steps"]


def report(number):
    return f"Report {number} from user{number}@corp-mail.org"


def reports():
    """Some are placed by their prompts, some by an earlier run of their id, and some by their group."""
    runs = [recording(n, task=Task(id=f"a{n % 20}", prompt=report(n))) for n in range(40)]
    return runs + [
        recording(n, task=Task(id=f"a{n}", prompt=report(n), group=f"g{n}")) for n in range(40, 50)
    ]


def sides(runs):
    splits = Splits(runs)
    return {int(re.search(r" (\d+) ", run.task.prompt)[1]): splits.of(run.task) for run in runs}


@pytest.mark.heavy
@pytest.mark.parametrize("redact", [False, True])
@pytest.mark.parametrize("format", [*FOR_TRAINING, "native", "atif"])
def test_a_task_keeps_its_side_through_export_and_import(format, redact):
    text = exported_text(format, *reports(), redact=redact, limit=35)[1]
    assert sides(imported_text(text)[1]) == {n: side for n, side in sides(reports()).items() if n >= 15}


def test_a_task_keeps_its_side_when_it_is_redacted_at_import():
    records = [{"messages": [user(report(n)), said("ok")]} for n in range(40)]
    assert sides(imported(*records, redact=True)) == sides(imported(*records))


@pytest.mark.parametrize("live", [False, True])
def test_a_task_keeps_its_side_when_it_is_redacted_as_it_is_recorded(live):
    play(recorder := redacted("traces.db", [r"Report"], live=live), *reports())
    recorder.close()
    assert sides(stored()) == sides(reports()) and "corp-mail" not in repr(stored())


def test_a_redacted_task_may_still_be_trained_on_for_a_final_model():
    assert {
        run.task.split for run in imported_text(exported_text("native", *reports(), redact=True)[1])[1]
    } == {None}


@pytest.mark.parametrize("format", ["openai", "native"])
def test_a_run_that_is_in_neither_split_stays_so_without_the_others(format):
    bridge = recording(0, 1, task=Task(id="a0", prompt="Alert 22"))
    [back] = imported_text(exported_text(format, recording(0), recording(22), bridge, limit=1)[1])[1]
    assert exported_text("openai", back, split="train")[0].records == 0


def test_a_group_survives_and_an_export_with_sides_adds_nothing_to_its_own_store():
    store_of("traces.db", reports())
    tracegym.export_traces(format="native", out="all.jsonl")
    assert '"side"' in Path("all.jsonl").read_text()
    assert (tracegym.import_traces("all.jsonl").unchanged, stored()) == (50, reports())
    with Store("traces.db") as store:
        assert store.merge("all.jsonl").unchanged == 50
    assert imported_text(Path("all.jsonl").read_text())[1][-1].task.group == "g49"


@pytest.mark.parametrize(("name", "split"), [("Dev", "validation"), ("test_sft", "test"), ("other", None)])
def test_a_split_is_read_under_its_usual_names(name, split):
    call = {"request": {"messages": [user("?")]}, "response": said("ok"), "metadata": {"split": name}}
    runs = imported({"messages": [user("?"), said("ok")], "split": name}, call)
    assert [run.task.split for run in runs] == [split, split]


@pytest.fixture
def first_left_out():
    with Store(store_of("traces.db", [recording(0), recording(1)])) as store:
        store.leave_out("a0")


@pytest.mark.parametrize(
    "options",
    [
        *({"format": format} for format in [*FOR_TRAINING, "own.py:Own"]),
        {"format": "native", "split": "train"},
    ],
)
def test_no_trainer_is_given_a_run_that_is_left_out_or_a_rollout_of_its_task(first_left_out, options):
    saved("class Own:\n def write(self, run, lose):\n  yield {'asked': run.task.prompt}", "own.py")
    task = Task(id="a0", prompt="Alert 0", split="train", recorded_in="run-0-0")
    store_of("traces.db", [recording(0, 1, task=task)])
    done = tracegym.export_traces(out="out", **options)
    assert set(re.findall(r"Alert \d", Path("out").read_text())) == {"Alert 1"}
    assert done.left_out["runs that are left out of training"] == 2


@pytest.mark.parametrize("format", ["native", "atif"])
def test_a_run_stays_left_out_in_a_new_store_and_in_one_that_had_it(first_left_out, format):
    tracegym.export_traces(format=format, out="out")
    tracegym.export_traces(format=format, out="redacted", redact_pattern="left")
    tracegym.import_traces("redacted", store="new.db")
    done = tracegym.import_traces("out", store=store_of("old.db", [recording(0), recording(1)]))
    assert (done.updated, done.unchanged, tracegym.import_traces("out").unchanged) == (1, 1, 2)
    for path in ("new.db", "old.db"):
        assert [is_left_out(run.tags) for run in stored(path)] == [True, False]
    with Store("old.db") as store:
        store.leave_out("a0", False)
    assert tracegym.import_traces("out", store="old.db").unchanged == 2


def test_a_run_is_left_out_if_any_of_the_files_says_so(first_left_out):
    tracegym.export_traces(format="native", out="out")
    saved(json.dumps(recording(0).model_dump()), "before")
    tracegym.import_traces("before", "out", store="new.db")
    assert [is_left_out(run.tags) for run in stored("new.db")] == [True, False]


def test_spans_give_a_tasks_split_side_and_group():
    task = {"split": "test", "side": "validation", "group": "case-1"}
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": "Is it?",
        "gen_ai.output.messages": "No.",
        **{f"tracegym.task.{name}": value for name, value in task.items()},
    }
    [run] = imported_text(lines({"trace_id": "a1", "span_id": "b1", "attributes": attributes}))[1]
    assert run.task.model_dump(include=set(task)) == task


@pytest.mark.parametrize("format", FOR_TRAINING)
@pytest.mark.parametrize("reason", ["length", "content_filter", "rejected"])
def test_a_spoilt_reply_is_in_no_export_for_training(format, reason):
    asked = [Message(role="user", content="Go")]
    steps = [
        Step(messages=asked, output=say("draft"), finish_reason=reason),
        Step(messages=asked, output=say("fine")),
    ]
    written = exported_text(format, Trajectory(id="1", status="done", steps=steps))[1]
    assert ("fine" in written, "draft" in written) == (True, False)
