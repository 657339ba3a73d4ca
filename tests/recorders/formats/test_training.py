"""Imported runs train here, and exported ones in TRL."""

import json
import math
import re
from pathlib import Path

import datasets
import pytest

import tracegym
from tests import tiny
from tests.recorders.formats.records import (
    FILES,
    TOOL,
    calling,
    chat,
    lines,
    result,
    said,
    saved,
    stored,
    user,
)
from tests.recorders.samples import ROOT
from tracegym.core.wire import write_message

PING = {
    "type": "function",
    "function": {"name": "ping", "parameters": {"properties": {"count": {"type": "integer"}}}},
}
OTHER = {
    "messages": [user("Ping."), calling("b", '{"count": 2}', "ping"), result("pong", "b"), said("ok")],
    "tools": [PING],
}


@pytest.mark.parametrize("format", ["trl", "trl-steps"])
def test_trl_trains_on_the_export_and_no_tool_borrows_keys(format, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    tracegym.import_traces(saved(lines({"messages": [user("Hi"), said("Hello")]}, chat(), OTHER)))
    tracegym.export_traces(format=format, out="train.jsonl")
    tiny.saved("my-model", "qwen2")
    page = (ROOT / "docs" / "formats.md").read_text("utf-8")
    [block] = [each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "SFTTrainer" in each]
    exec(block, names := {})
    trainer = names["trainer"]
    assert trainer.state.global_step and 0 < trainer.state.log_history[-1]["train_loss"] < math.inf
    expected = []
    for step in (step for run in stored() for step in run.steps[-1 if format == "trl" else 0 :]):
        messages = [write_message(each) for each in (*step.messages, step.output)]
        for call in (call["function"] for each in messages for call in each.get("tool_calls", [])):
            call["arguments"] = json.loads(call["arguments"])
        expected.append(
            trainer.processing_class.apply_chat_template(messages, tools=step.tools or None, tokenize=False)
        )
    seen = [trainer.processing_class.decode(row["input_ids"]) for row in trainer.train_dataset]
    assert seen == expected
    assert json.dumps(TOOL) in seen[1] and json.dumps(PING) in seen[-1] and "null" not in "".join(seen)


def test_a_tool_call_may_first_come_after_the_rows_from_which_datasets_infers(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    tracegym.import_traces(saved(lines(*[{"messages": [user("Hi"), said("Hello")]}] * 20, chat(), OTHER)))
    tracegym.export_traces(format="trl", out="train.jsonl")
    data = datasets.load_dataset(
        "json", data_files="train.jsonl", cache_dir=str(tmp_path / "c"), chunksize=500
    )
    assert list(data["train"]) == [json.loads(line) for line in Path("train.jsonl").read_text().splitlines()]


def test_sft_takes_the_imported_runs_that_did_not_fail():
    tracegym.import_traces(FILES / "inspect.eval", saved(lines(chat(reward=0), OTHER)))
    report = tracegym.data_report(tiny.saved("base", "qwen2"), store="traces.db", hold_out=False)
    assert (report.kept.trajectories, report.kept.steps) == (2, 5)
    assert sum(amount.trajectories for amount in report.dropped.values()) == 3
