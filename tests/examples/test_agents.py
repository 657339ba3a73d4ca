"""The example agents and a model object of the user's own, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
MODEL = """
from tests.scripted import ScriptedModel, call, in_turn, say

model = ScriptedModel(in_turn(call("service_on", port=5432), say("PostgreSQL.")))
"""
SHOUT = """
import tracegym

class Shout:
    name = "shout"

    async def complete(self, request):
        temperature = request.sampling.temperature
        text = request.messages[-1].content.upper() if temperature is None else f"temperature {temperature}"
        return tracegym.Step.answering(request, tracegym.Message(role="assistant", content=text))

model = tracegym.load(Shout(), framework="langchain")
print(model.invoke("hello").content)
model.temperature = 0.2
print(model.invoke("hello").content)
"""


def python(folder, *arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize("framework", ["langchain", "autogen", "strands"])
def test_an_example_prints_the_trajectory_it_recorded(framework, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    printed = python(tmp_path, ROOT / "examples" / f"{framework}_agent.py", "model.py:model")
    assert printed == ['call: service_on {"port": 5432}', "result: postgresql", "done: PostgreSQL."]


def test_load_takes_any_model_object_and_passes_on_a_changed_setting(tmp_path):
    assert python(tmp_path, "-c", SHOUT) == ["HELLO", "temperature 0.2"]
