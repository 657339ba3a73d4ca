"""From the names, weights and options that a user gives to functions."""

import re

import pytest

from tests.plugins.rewards.runs import SOLUTION, play
from tracegym import InputError, TracegymWarning
from tracegym.core.readers.documents import parse_yaml
from tracegym.core.rewards import COMPOSITE, open_rewards

MINE = """
import asyncio
def one(trajectory): return len(trajectory.steps)
def two(trajectory, environment): return len(environment.milestones)
def optional(trajectory, environment=None): return len(environment.milestones)
async def later(trajectory): return len(trajectory.steps)
async def later_two(trajectory, environment): return len(environment.milestones)
def limited(trajectory, limit=5): return limit
def texts(trajectory, *, code: str): return len(code)
class Scaled:
    def __init__(self, by: float): self.by = by
    async def __call__(self, trajectory): return self.by * len(trajectory.steps)
def none(): ...
def three(a, b, c): ...
def forgot(trajectory): ...
async def hangs(trajectory): await asyncio.sleep(600)
class Broken:
    def __init__(self): 1 / 0
NUMBER = 3
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)


@pytest.mark.parametrize(
    ("chosen", "weights"),
    [
        ({"composite": None}, COMPOSITE),
        ({"composite": "2"}, {name: 2 * weight for name, weight in COMPOSITE.items()}),
        ({"format": 0, "composite": {}}, {**COMPOSITE, "format": 0}),
        ({"binary": "1e-1", "uniqueness": None}, {"binary": 0.1, "uniqueness": 0.1}),
        ({"milestones": {"Weight": "2"}, "mine.py:one": None}, {"milestones": 2, "mine.py:one": 1}),
    ],
)
def test_weights(chosen, weights):
    found, functions = open_rewards(chosen)
    assert found == weights and list(functions) == list(found)


def test_a_reward_with_options_takes_its_place_in_the_composite():
    weights, _ = open_rewards({"composite": None, "format:0.9": None})
    assert weights["format:0.9"] == COMPOSITE["format"] and "format" not in weights


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("mine.py:one: 1", 3),
        ("mine.py:two: 1", 2),
        ("mine.py:optional: 1", 2),
        ("mine.py:later: 1", 3),
        ("mine.py:later_two: 1", 2),
        ("mine.py:limited: 1", 5),
        ("mine.py:limited: {limit: 7}", 7),
        ("mine.py:texts: {code: 007}", 3),
        ("mine.py:Scaled: {by: 1.5}", 4.5),
        ("temporal_decay: {decay: 0.5}", 0.25),
        ("temporal_decay:0.5: 1", 0.25),
    ],
)
def test_a_plain_function_is_a_reward_and_takes_options_from_yaml(line, value):
    chosen = parse_yaml("recipe", line).value
    assert play(SOLUTION, rewards=chosen).score.components == dict.fromkeys(chosen, value)


def test_python_may_give_the_function_itself():
    def turns(trajectory):
        return len(trajectory.steps)

    [(name, value)] = play(SOLUTION, rewards={turns: 0.5}).score.components.items()
    assert name.endswith("turns") and value == 3


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({}, "Give names and weights"),
        ({"binray": 1}, "Did you mean binary?"),
        ({"composit": 1}, "Did you mean composite?"),
        ({"binary": "much"}, "The weight of the reward binary is 'much'. Give a number."),
        ({"binary": "nan"}, "Give a number"),
        ({"binary": [1]}, "Give a number"),
        ({"binary": {"wieght": 1}}, "Did you mean weight?"),
        ({"binary:3": 1}, "has no options"),
        ({"composite": {"format": 1}}, "Write format beside it"),
        ({"uniqueness": {"decay": "1.5"}}, "less than or equal to 1"),
        ({"uniqueness": {"decay": "nan"}}, "The option decay"),
        ({"judge": None}, "needs the option model. Write judge:FILE.yaml"),
        ({"judge:gone.yaml": None}, "gone.yaml cannot be read"),
        ({"mine.py:none": 1}, "must be a function of (trajectory, environment)"),
        ({"mine.py:three": 1}, "must be a function of (trajectory, environment)"),
        ({"mine.py:NUMBER": 1}, "must be a function of (trajectory, environment)"),
        ({"mine.py:Broken": 1}, "cannot be made: ZeroDivisionError"),
    ],
)
def test_a_wrong_choice_is_refused(chosen, message):
    with pytest.raises(InputError, match=re.escape(message)):
        open_rewards(chosen)


def test_options_come_from_a_file_whose_faults_have_a_line(tmp_path):
    (tmp_path / "soon.yaml").write_text("weight: 3\ndecay: 0.5\n", encoding="utf-16")
    assert open_rewards({"temporal_decay:soon.yaml": None})[0] == {"temporal_decay:soon.yaml": 3}
    assert open_rewards({"temporal_decay:soon.yaml": 2})[0] == {"temporal_decay:soon.yaml": 2}
    (tmp_path / "soon.yaml").write_text("weight: 3\nDecy: 0.5\n")
    with pytest.raises(InputError, match=r"soon.yaml, line 2, Decy: .* Did you mean decay"):
        open_rewards({"temporal_decay:soon.yaml": None})


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "reason"), [("forgot", "It returned None"), ("hangs", "within 3 s")])
def test_an_absent_component_says_why(name, reason):
    with pytest.warns(TracegymWarning):
        score = play([], rewards={f"mine.py:{name}": 1, "binary": 1}, timeout=3).score
    assert list(score.components) == ["binary"] and reason in score.absent[f"mine.py:{name}"]
