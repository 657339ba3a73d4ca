"""Redaction of whole runs, in a store and on the way to one."""

import json
from itertools import islice

import pytest

import tracegym
from tests.recorders.redaction.fakes import ADDRESS, API_KEY, PASSWORD, bytes_of
from tests.scripted import call, say
from tracegym import Message, Score, Step, Task, ToolResult, Trajectory
from tracegym.core.episode import Episode, Sink
from tracegym.core.trajectory import Sampling, Tokens, task_of
from tracegym.plugins.benchmarks.minictf import MiniCTF
from tracegym.recorders.redaction import Redactor, redacted, secrets_in
from tracegym.recorders.redaction.placeholders import PLACEHOLDER


def everywhere(secret):
    """Only one field says that it is a password, and that comes last."""
    tool = {"type": "function", "function": {"name": "login", "description": f"Try {secret}."}}
    asked = Message(role="user", content=f"Use {secret}", name=ADDRESS, attachments=[{"url": f"/{secret}"}])
    first = Step(
        messages=[asked],
        tools=[tool],
        response_format={"json_schema": {"description": secret}},
        sampling=Sampling(stop=[secret]),
        model=f"vllm:http://host/?api_key={API_KEY}",
        output=call("shell", command=f"echo {secret}").model_copy(update={"reasoning": f"Is it {secret}?"}),
        tokens=Tokens(prompt=list(secret.encode()), completion=[1]),
    )
    return Trajectory(
        id="run",
        status="agent_error",
        task=task_of(f"Use {secret}", {"hint": [secret]}).model_copy(update={"choices": [secret]}),
        steps=[
            first,
            Step(messages=[asked, first.output], tools=[tool], output=call("login", password=secret)),
        ],
        tool_results=[ToolResult(name="shell", arguments=json.dumps({"command": secret}), content=secret)],
        answer=secret,
        error=f"{secret} failed",
        tags={ADDRESS: secret},
        score=Score(outcome=1, answer=secret, components={ADDRESS: 1}, absent={"judge": f"No {secret}"}),
    )


def replay(run, recorder):
    episode = Episode(Sink(recorder), run.task, tags=run.tags)
    episode.add_step(run.steps[0])
    episode.add_tool_result(run.tool_results[0])
    episode.add_step(run.steps[1])
    return episode


def read(path):
    with tracegym.open_traces(path) as traces:
        return list(traces.trajectories())


@pytest.mark.parametrize("secret", [PASSWORD, "swordfish"])
def test_every_field_has_the_same_placeholder(secret):
    run = everywhere(secret)
    clean = Redactor().trajectory(run)
    spelt = clean.model_dump_json()
    assert [each for each in (secret, ADDRESS, API_KEY) if each in spelt] == []
    assert len(set(PLACEHOLDER.findall(spelt))) == 3
    assert json.loads(clean.steps[1].output.tool_calls[0].arguments) == {"password": clean.answer}
    assert (clean.steps[0].tokens, clean.score.answer) == (None, clean.answer)
    assert Trajectory.model_validate_json(spelt) == clean == Redactor().trajectory(clean)
    assert (secrets_in(run), secrets_in(clean)) == ({"password": 1, "email": 1, "key": 1}, {})


@pytest.mark.parametrize("word", ["user", "function", "login", "password", "command"])
def test_a_password_that_is_also_a_name_leaves_the_structure_alone(word):
    clean = Redactor().trajectory(everywhere(word))
    step = Trajectory.model_validate(clean.model_dump()).steps[1]
    assert (step.tools[0]["type"], step.tools[0]["function"]["name"]) == ("function", "login")
    assert step.output.tool_calls[0].name == "login"
    assert PLACEHOLDER.fullmatch(json.loads(step.output.tool_calls[0].arguments)["password"])


def test_a_tasks_id_confirms_no_guess_and_still_tells_tasks_apart():
    def id_of(task):
        return Redactor().trajectory(Trajectory(id="run", task=task)).task.id

    one, other = task_of("password=letmein"), task_of("password=letmeout")
    assert id_of(one) == id_of(one)
    assert len({one.id, other.id, id_of(one), id_of(other)}) == 4
    assert id_of(Task(id="ticket-42", prompt=one.prompt)) == "ticket-42"
    assert id_of(task_of("Sell tea.")) == task_of("Sell tea.").id


@pytest.mark.parametrize("path", ["traces.db", "traces.jsonl"])
def test_the_stores_bytes_never_hold_a_secret(path, no_warning):
    recorder = redacted(path)
    episode = replay(everywhere(PASSWORD), recorder)
    episode.finish()
    episode.score(1, answer=PASSWORD)
    assert [each for each in (PASSWORD, ADDRESS, API_KEY) if each.encode() in bytes_of(path)] == []
    recorder.close()
    assert read(path) == [Redactor().trajectory(episode.trajectory)]


def test_closing_writes_an_unfinished_run(no_warning):
    recorder = redacted("traces.db")
    replay(everywhere(PASSWORD), recorder)
    recorder.close()
    [run] = read("traces.db")
    assert (run.status, len(run.steps), len(run.tool_results)) == ("interrupted", 2, 1)
    assert run.task.prompt == f"Use {run.tool_results[0].content}"
    assert PASSWORD.encode() not in bytes_of("traces.db")


def test_a_live_recorder_writes_each_step_at_once(no_warning):
    episode = Episode(Sink(redacted("traces.db", live=True)), "ticket-42")
    episode.add_step(everywhere("swordfish").steps[1])
    episode.add_tool_result(ToolResult(name="login", content="swordfish is wrong"))
    [run] = read("traces.db")
    assert (run.status, run.task.id, len(run.steps), len(run.tool_results)) == ("running", "ticket-42", 1, 1)
    assert b"swordfish" not in bytes_of("traces.db")


def test_a_label_given_through_the_recorder_is_redacted():
    recorder = redacted("traces.db")
    recorder.add(Trajectory(id="run", task=Task(id=ADDRESS), status="done", answer=API_KEY))
    assert recorder.score(ADDRESS, answer=API_KEY) == 1
    assert read("traces.db")[0].solved
    assert API_KEY.encode() not in bytes_of("traces.db")


def test_a_pause_is_found_by_a_key_that_the_store_does_not_hold():
    keys = [f"{ADDRESS}#1", "ab" * 32, "thread-7"]
    steps = [Step(messages=[], output=say(f"password={PASSWORD}"))]
    redacted("traces.db").episode_end(Trajectory(id="run", status="paused", resume_keys=keys, steps=steps))
    assert [key.encode() in bytes_of("traces.db") for key in keys] == [False, False, True]
    assert redacted("traces.db").resume(keys[0]).resume_keys == keys


def test_minictf_holds_no_secret():
    benchmark = MiniCTF()
    for task in islice(benchmark.tasks("train", 0), 330):
        files = benchmark.puzzle(task).files.items()
        results = [
            ToolResult(name="shell", content=f"{name}: {data.decode('latin-1')}") for name, data in files
        ]
        assert not secrets_in(Trajectory(id="run", task=task, tool_results=results))
