"""The built-in plugins pass the suite."""

import json

import pytest

import tracegym
from tests.adapters.recording.test_otel import collector as collector
from tests.sandboxes import need_bubblewrap, need_docker, no_engine
from tests.scripted import ScriptedModel, call, openai_server, say
from tracegym.core.registry import registry
from tracegym.testing import assert_conforms

#: These need an argument, and are checked below.
APART = {"judge", "otel"}


def built_in(*kinds):
    entries = (entry for kind in kinds for entry in registry().entries(kind).values())
    return [
        (entry.kind, entry.name)
        for entry in entries
        if entry.package == "tracegym" and (entry.name not in APART or entry.kind == "format")
    ]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *built_in("adapter", "recorder", "reward", "sandbox", "format", "trainer"),
        ("benchmark", "minictf"),
        ("benchmark", "world:night-shift"),
        ("model", "expert"),
    ],
)
def test_a_built_in_conforms(kind, name):
    {"bubblewrap": need_bubblewrap, "docker": need_docker}.get(name, lambda: None)()
    assert_conforms(name, kind, tasks=2)


def test_a_store_and_its_recorded_model_conform(tmp_path):
    store = tracegym.Store(tmp_path / "traces.db")
    for number in range(40):
        task, answer = (
            tracegym.Task(id=str(number), prompt=f"Judge alert {number}."),
            ["benign", "bad"][number % 2],
        )
        step = tracegym.Step(
            messages=[tracegym.Message(role="user", content=task.prompt)], output=say(answer)
        )
        run = tracegym.Trajectory(id=task.id, task=task, status="done", steps=[step], answer=answer)
        store.episode_end(run.model_copy(update={"score": tracegym.Score(outcome=1, answer=answer)}))
    store.close()
    assert_conforms(f"store:{tmp_path}/traces.db", tasks=5)
    assert_conforms("recorded", benchmark=f"store:{tmp_path}/traces.db")


@pytest.mark.heavy
def test_the_outside_benchmarks_conform(tmp_path, monkeypatch):
    from tests.plugins.benchmarks import test_cybench, test_intercode

    need_bubblewrap()
    no_engine(tmp_path, monkeypatch)
    test_cybench.add(tmp_path)
    assert_conforms(f"cybench:{tmp_path},all")
    assert_conforms(test_intercode.checkout(tmp_path, {"note": "text"}) + ",all")


def test_the_otel_recorder_conforms(collector):
    report = assert_conforms(collector.store, "recorder")
    assert [each.status for each in report.checks].count("passed") == 3
    assert collector.spans()


def test_the_hf_backend_conforms(tmp_path):
    from tests import tiny

    assert_conforms(f"hf:{tiny.saved(tmp_path)}")


def test_the_litellm_backend_conforms(monkeypatch):
    def script(request):
        if request.tool_choice == "required":
            return call("door", number=1)
        return say('{"state": "open"}' if request.response_format else "open")

    with openai_server(script) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_BASE", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        report = assert_conforms("litellm:openai/gpt-4o")
    assert [each.detail for each in report.checks[3:5]] == ["Honoured.", "Honoured."]


def test_the_judge_conforms():
    model = ScriptedModel(lambda request: say(json.dumps({"reason": "Fine.", "score": 7})))
    assert_conforms(registry().load("reward", "judge")(model), "reward")
    assert model.requests
