import shutil
import warnings
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

import tracegym
from tests.app.viewer.pages import MARKUP, chromium, watched
from tracegym.app.cli import main

BENCHMARK = f'''
import tracegym
from tests.tiny import Coin

class Marked(Coin):
    def tasks(self, split, seed):
        first = {{"train": 0, "validation": 100, "test": 200}}[split]
        for n in range(first, first + 8):
            yield tracegym.Task(id=f"{{n}} " + {MARKUP!r}, prompt="Toss. " + {MARKUP!r}, difficulty=1 + n % 2)

    def fingerprint(self, task):
        return task.id

    def open(self, task):
        def toss() -> str:
            """Toss."""
            return "ok " + {MARKUP!r}

        return tracegym.Environment(tools=[toss])

    def expert(self, task):
        yield tracegym.ToolCall(name="toss")
        return "yes" if task.difficulty == 1 else "no"
'''
RECIPE = """\
model: base
benchmark: coin.py:Marked
max_tokens: 60
max_turns: 3
deterministic: yes
collect: {tasks: 4}
sft: {lora_rank: 0, min_score: 0, epochs: 120, learning_rate: 0.02, precision: fp32}
grpo:
  steps: 3
  tasks_per_step: 2
  learning_rate: 3e-3
  rewards: composite
  validation_tasks: 1
  precision: fp32
eval: {tasks: 3}
"""


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The folder of a real run of a tiny model, and what the command printed. No test may change it."""
    from tests import tiny

    home = tmp_path_factory.mktemp("viewer")
    tiny.saved(home / "base")
    (home / "coin.py").write_text(BENCHMARK)
    (home / "recipe.yaml").write_text(RECIPE)
    with warnings.catch_warnings(action="ignore", category=tracegym.TracegymWarning):
        done = CliRunner().invoke(main, ["run", str(home / "recipe.yaml"), "--out", str(home / "run")])
    assert done.exit_code == 0, done.output
    return home / "run", done.stdout


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda store, **options: stack.enter_context(tracegym.view(store, port=0, **options)).url


@pytest.fixture(scope="module")
def browser():
    """For a module only: Playwright keeps an event loop running in this thread while it is open."""
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    with watched(browser) as opened:
        yield opened
