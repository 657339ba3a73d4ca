"""Import and export lose no score and no null, and give away no secret."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pyarrow
import pyarrow.parquet
import pytest

import tracegym
from tests.recorders.formats.records import (
    FILES,
    chat,
    imported,
    imported_text,
    lines,
    said,
    saved,
    stored,
    user,
)
from tests.recorders.formats.test_files import parquet
from tests.stores import recording, store_of
from tracegym import InputError, Store
from tracegym.core.trajectory import task_of

SECRET = "Log in with password=letmein7 today."


def call(id="r1", **more):
    return {"request": {"messages": [user(SECRET)]}, "response": said("ok", id=id), **more}


def atif(**more):
    steps = [
        {"step_id": 1, "source": "user", "message": SECRET},
        {"step_id": 2, "source": "agent", "message": "ok"},
    ]
    return {"schema_version": "ATIF-v1.7", "steps": steps, **more}


def span(**more):
    said = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": SECRET, "gen_ai.output.messages": "ok"}
    return {"trace_id": "ab" * 16, "span_id": "b1", "attributes": said | more}


def inspect_log(value):
    log = json.loads((FILES / "inspect.json").read_text())
    who = next(sample for sample in log["samples"] if sample["id"] == "who")
    return log | {"samples": [who | {"scores": {"includes": {"value": value}}}]}


SCORED = {
    "openai": lambda value: chat(reward=value),
    "nested": lambda value: chat(reward=None, metadata={"reward": value}),
    "capital": lambda value: chat(Score=value),
    "sharegpt": lambda value: {
        "conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": "ok"}],
        "score": value,
    },
    "calls": lambda value: call(reward=value),
    "atif": lambda value: atif(final_metrics={"extra": {"reward": value}}),
    "atif-top": lambda value: atif(reward=value),
    "otel": lambda value: span(**{"gen_ai.evaluation.score.value": value}),
    "otel-label": lambda value: span(**{"gen_ai.evaluation.score.label": value}),
    "inspect": inspect_log,
}


@pytest.mark.parametrize("format", SCORED)
def test_a_score_is_read_or_refused_and_only_null_is_unscored(format):
    scores = [imported(SCORED[format](value))[0].score for value in ("FAIL", "pass", "0.5", [0], None)]
    assert [score and score.outcome for score in scores] == [0, 1, 0.5, 0, None]
    for value in ("awful", "3/5", [0, 1], "Infinity"):
        with pytest.raises(InputError, match="cannot be read as a score"):
            imported(SCORED[format](value))


@pytest.mark.parametrize("value", [float("nan"), {"failed": True}])
def test_an_unreadable_reward_is_not_passed_over_for_another_field(value):
    with pytest.raises(InputError, match=r"line 1: .*'reward'"):
        imported(chat(reward=value, success=True))


def test_a_sample_that_inspect_could_not_score_is_no_finished_run():
    [run] = imported(inspect_log(float("nan")))
    assert (run.status, run.score) == ("infra_error", None)


def test_a_score_may_be_a_label_an_object_or_on_an_earlier_call():
    records = [chat("a", label=False), chat("b", reward={"value": 0}), call(session_id="s", reward=0)]
    assert [run.score.outcome for run in imported(*records, call("r2", session_id="s"))] == [0, 0, 0]


@pytest.mark.parametrize("record", [chat(SECRET), call(), atif()])
def test_no_id_of_a_redacted_run_can_be_made_without_the_key(record, monkeypatch):
    tracegym.import_traces(saved(lines(record)))
    [plain], [clean] = stored(), imported(record, redact=True)
    for format in ("native", "atif"):
        tracegym.export_traces(format=format, redact=True, out=(out := io.StringIO()))
        assert plain.id not in out.getvalue() and plain.task.id not in out.getvalue()
        assert [run.id for run in imported_text(out.getvalue())[1]] == [clean.id]
    monkeypatch.setenv("TRACEGYM_REDACTION_KEY", "the key of somebody else")
    assert len({plain.id, clean.id, imported(record, redact=True)[0].id}) == 3


@pytest.mark.parametrize("redacted_first", [False, True])
@pytest.mark.parametrize("record", [chat(SECRET), call()])
def test_a_run_is_known_again_redacted_or_not_and_stays_deleted(record, redacted_first):
    tracegym.import_traces(saved(lines(record)), redact=redacted_first)
    assert [tracegym.import_traces("in.jsonl", redact=each).unchanged for each in (False, True)] == [1, 1]
    with Store("traces.db") as store:
        store.delete(stored()[0].id)
    assert [tracegym.import_traces("in.jsonl", redact=each).deleted for each in (False, True)] == [1, 1]


def test_a_trace_keeps_its_id_and_its_task_loses_a_hash_of_the_input():
    hashed = task_of(SECRET, {"host": "db"}).id
    [run] = imported(span(**{"tracegym.task.id": hashed}), redact=True)
    assert run.id == "ab" * 16 and run.task.id != hashed


def using(name, arguments, parameters):
    reply = said("", tool_calls=[{"id": "a", "function": {"name": name, "arguments": arguments}}])
    tool = {"type": "function", "function": {"name": name, "parameters": parameters}}
    return {"messages": [user(name), reply], "tools": [tool]}


def test_parquet_keeps_real_nulls_and_lends_none():
    text, optional = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    records = [
        using(
            "close",
            {"note": None, "owner": None},
            {"properties": {"note": text | {"default": None}, "owner": optional}, "required": ["owner"]},
        ),
        using("assign", {"owner": "ana"}, {"properties": {"owner": text | {"default": "me"}}}),
        using("ping", {"host": "db"}, {"properties": {"host": text, "owner": text}}),
    ]
    for run, record in zip(imported_text(parquet(records))[1], records, strict=True):
        [step], [made] = run.steps, record["messages"][1]["tool_calls"]
        assert step.tools == record["tools"]
        assert json.loads(step.output.tool_calls[0].arguments) == made["function"]["arguments"]


def test_parquet_keeps_the_nulls_of_a_map():
    text = pyarrow.string()
    calls = pyarrow.list_(pyarrow.struct({"name": text, "arguments": pyarrow.map_(text, text)}))
    messages = pyarrow.list_(pyarrow.struct({"role": text, "content": text, "tool_calls": calls}))
    made = [{"name": "f", "arguments": [("a", None), ("b", "x")]}, {"name": "g", "arguments": []}]
    column = pyarrow.array([[user("?"), said("", tool_calls=made)]], messages)
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), data := io.BytesIO())
    [run] = imported_text(data.getvalue())[1]
    assert [json.loads(each.arguments) for each in run.steps[0].output.tool_calls] == [
        {"a": None, "b": "x"},
        {},
    ]


DYING = """
import os, signal

class Dying:
    def write(self, run, lose):
        yield {"text": "x" * 100_000}
        if run.id == "run-2-0":
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_export_leaves_no_file():
    store_of("traces.db", map(recording, range(3)))
    saved(DYING, "dying.py")
    program = "import tracegym; tracegym.export_traces(format='dying.py:Dying', out='new/runs.jsonl')"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert list(Path("new").iterdir()) == []


@pytest.mark.parametrize("can_be_named", [True, False])
def test_an_export_is_its_owners_alone(can_be_named, monkeypatch):
    if not can_be_named:
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    store_of("traces.db", map(recording, range(3)))
    for out in ("new/runs.jsonl", saved("", "empty.jsonl")):
        tracegym.export_traces(format="native", out=out)
        assert (Path(out).stat().st_mode & 0o777, imported_text(Path(out).read_text())[1]) == (
            0o600,
            stored(),
        )
    assert Path("new").stat().st_mode & 0o777 == 0o700
