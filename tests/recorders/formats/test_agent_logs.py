"""Reading ATIF documents and Inspect's logs."""

import json
import zipfile

import pytest

import tracegym
from tests.recorders.formats.records import (
    ASKED,
    FILES,
    TOOL,
    imported,
    imported_text,
    outline,
    saved,
    stored,
)
from tracegym import InputError

CALL = {"tool_call_id": "a", "function_name": "lookup", "arguments": {"host": "db"}}


def document(*steps, version="1.7", name="triage", **more):
    numbered = [{"step_id": number, **step} for number, step in enumerate(steps, 1)]
    agent = {"name": name, "version": "1", "model_name": "m", "tool_definitions": [TOOL]}
    return {
        "schema_version": f"ATIF-v{version}",
        "session_id": "s",
        "agent": agent,
        "steps": numbered,
        **more,
    }


def turn(source, message, *results, **more):
    return {"source": source, "message": message, **more} | (
        {"observation": {"results": results}} if results else {}
    )


@pytest.mark.parametrize("minor", range(9))
def test_each_version_of_atif_is_read(minor):
    metrics = {
        "prompt_tokens": 5,
        "completion_tokens": 1,
        "prompt_token_ids": [1],
        "completion_token_ids": [2],
    }
    [run] = imported(
        document(
            turn("user", [{"type": "text", "text": "Is db up?"}] if minor >= 6 else "Is db up?"),
            turn(
                "agent",
                "",
                {"source_call_id": "a", "content": "up"},
                tool_calls=[CALL],
                reasoning_content="Ask.",
            ),
            turn("agent", "yes", metrics=metrics, timestamp="2025-01-01T00:00:00Z", model_name="n"),
            version=f"1.{minor}",
            extra={"reward": 1},
        )
    )
    first, last = run.steps
    assert (outline(run), run.answer, run.solved, run.tags) == (ASKED, "yes", True, {"session_id": "s"})
    assert (first.output.reasoning, first.model, first.agent, first.tools) == ("Ask.", "m", "triage", [TOOL])
    assert (last.model, last.started_at, last.usage.prompt_tokens, last.tokens.completion) == (
        "n",
        1735689600,
        5,
        [2],
    )


def test_a_later_major_version_is_refused():
    with pytest.raises(InputError, match="knows ATIF-v1"):
        imported(document(turn("user", "a"), version="2.0"))


def test_a_session_id_does_not_make_two_runs_one():
    assert len(imported(*(document(turn("user", "a"), turn("agent", text)) for text in "xy"))) == 2


def test_copied_and_scripted_steps_are_history_and_a_compaction_replaces_it():
    boundary = {"context_management": {"type": "compaction", "boundary": "replace"}}
    [run] = imported(
        document(
            turn("system", "Be brief."),
            turn("user", "Go."),
            turn("agent", "old", is_copied_context=True),
            turn("agent", "ls", {"content": "a.log"}, llm_call_count=0),
            turn("agent", "seen"),
            turn("system", "Compacted.", {"content": "So far: a.log."}, extra=boundary),
            turn("system", "Be brief.", is_copied_context=True),
            turn("agent", "done"),
        )
    )
    assert [each.content for each in run.steps[0].messages] == ["Be brief.", "Go.", "old", "ls", "a.log"]
    assert outline(run) == [("system", "Be brief."), ("user", "So far: a.log."), ("assistant", "done")]
    assert len(run.steps) == 2


def test_embedded_sub_agents_join_the_run_and_links_to_files_are_counted():
    helper = document(turn("user", "Check."), turn("agent", "fine"), name="helper", trajectory_id="h")
    links = {
        "source_call_id": "a",
        "content": "fine",
        "subagent_trajectory_ref": [{"trajectory_path": "b.json"}],
    }
    steps = turn("user", "Go."), turn("agent", "", links, tool_calls=[CALL]), turn("agent", "benign")
    done, [run] = imported_text(json.dumps(document(*steps, subagent_trajectories=[helper])))
    assert sorted(step.agent for step in run.steps) == ["helper", "triage", "triage"]
    assert (run.answer, run.task.prompt, list(done.left_out.values())) == ("benign", "Go.", [1])


@pytest.mark.parametrize("name", ["inspect.eval", "inspect.json"])
def test_a_log_that_inspect_wrote(name):
    done = tracegym.import_traces(FILES / name)
    runs = {run.task.id: run for run in stored()}
    assert {id: (run.status, len(run.steps)) for id, run in runs.items()} == {
        "logins/who": ("done", 3),
        "logins/loop": ("truncated", 3),
        "logins/crash": ("infra_error", 0),
    }
    run = runs["logins/who"]
    assert (run.task.prompt, run.answer, run.tags) == (
        "Who failed to log in?",
        "mallory",
        {"level": "2", "epoch": "1"},
    )
    assert (run.score.outcome, run.score.answer) == (1, "mallory")
    assert run.score.components == {"includes": 1, "model_graded_fact": 0.5}
    texts = ["Error: There is no log mail.", "login failed for mallory\n" * 8]
    assert [(each.content, each.is_error) for each in run.tool_results] == [
        (texts[0], True),
        (texts[1], False),
    ]
    last = run.steps[-1]
    assert [each.content for each in last.messages if each.role == "tool"] == texts
    assert last.messages[0].content == "You read logs, and name the user. " * 4
    assert (last.output.reasoning, last.tools[0]["function"]["name"]) == ("Eight failures.", "read_log")
    assert done.left_out["model calls of scorers"] == 2


def test_both_forms_of_a_log_are_the_same_runs():
    tracegym.import_traces(FILES / "inspect.eval")
    done = tracegym.import_traces(FILES / "inspect.json")
    assert (done.added, done.updated, done.unchanged) == (0, 0, 3)


def log():
    whole = json.loads((FILES / "inspect.json").read_text())
    return whole, next(sample for sample in whole["samples"] if sample["id"] == "who")


def test_a_log_is_read_a_sample_at_a_time_and_may_hold_nan():
    whole, who = log()
    who["scores"]["model_graded_fact"]["value"] = float("nan")
    whole["samples"] = [who | {"uuid": str(number)} for number in range(9)]
    runs = imported_text(json.dumps(whole), max_record_mb=0.1)[1]
    assert [list(run.score.absent) for run in runs] == [["model_graded_fact"]] * 9


def test_a_sample_without_events_is_read_from_its_messages():
    whole, who = log()
    [run] = imported(whole | {"samples": [who | {"events": []}]})
    assert outline(run) == outline(imported(whole | {"samples": [who]})[0])
    assert [each.is_error for each in run.tool_results] == [True, False]


def test_a_log_scored_again_updates_the_score_but_not_over_a_label():
    whole, who = log()
    tracegym.import_traces(FILES / "inspect.json")
    who["scores"]["includes"]["value"] = "I"
    assert tracegym.import_traces(saved(json.dumps(whole))).updated == 1
    with tracegym.Store("traces.db") as store:
        assert [run.score.outcome for run in store.trajectories(task="logins/who")] == [0]
        store.score("logins/who", 0.5)
        assert tracegym.import_traces(FILES / "inspect.json").updated == 0
        assert [run.score.outcome for run in store.trajectories(task="logins/who")] == [0.5]


def test_a_killed_runs_log_has_only_its_journal_and_a_samples_last_copy_counts():
    whole, who = log()
    with (
        zipfile.ZipFile("log", "w", zipfile.ZIP_DEFLATED) as archive,
        pytest.warns(UserWarning, match="Duplicate"),
    ):
        archive.writestr("_journal/start.json", json.dumps({"eval": whole["eval"]}))
        for sample in (who | {"error": {"message": "first try"}}, who):
            archive.writestr("samples/who_epoch_1.json", json.dumps(sample))
    tracegym.import_traces("log")
    assert [run.status for run in stored()] == ["done"]


def test_the_order_of_a_logs_keys_changes_neither_task_nor_outcome():
    text = (FILES / "inspect.json").read_text()
    turned = json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    heads = [
        [(run.id, run.task, run.score) for run in imported_text(each)[1]]
        for each in (text, json.dumps(turned))
    ]
    assert heads[0] == heads[1]
