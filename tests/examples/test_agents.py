"""The example agents and the code in docs/frameworks.md, each in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODEL = """
from tests.scripted import ScriptedModel, call, in_turn, say

model = ScriptedModel(in_turn(call("service_on", port=5432), say("PostgreSQL.")))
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


def test_the_code_in_the_frameworks_page_runs(tmp_path):
    page = (ROOT / "docs" / "frameworks.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert python(tmp_path, "-c", code) == ["HELLO", "temperature 0.2"]
