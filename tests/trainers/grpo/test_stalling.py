import pytest

import tracegym
from tests import tiny
from tests.games import Corridor
from tests.scripted import say
from tracegym import InputError, Message, Request, Step, Trajectory
from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Tokens
from tracegym.trainers.grpo.advantages import group_examples, step_advantages


def through(*states):
    asked = (Request(messages=[Message(role="user", content=state)]) for state in states)
    steps = [Step.answering(each, say("go"), tokens=Tokens(prompt=[1], completion=[2])) for each in asked]
    return Trajectory(id="run", steps=steps)


GROUP = [(through("hall", "door"), 1.0), (through("hall", "cellar", "door"), 1.0)]


def test_steps_are_compared_with_those_from_the_same_state():
    gap = (0.95 - 0.95**2) / 2
    assert step_advantages(GROUP, scale=False) == [pytest.approx([gap, 0]), pytest.approx([-gap, 0, 0])]


def test_step_advantages_teach_where_all_rollouts_earned_the_same():
    assert group_examples([GROUP], GRPOSettings(), 10) == []
    examples = group_examples([GROUP], GRPOSettings(step_weight=2), 10)
    assert [each.advantage for each in examples] == pytest.approx([2**0.5, -(2**0.5)], abs=0.01)


@pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")
@pytest.mark.parametrize("agent", ["plain", "langchain"])
def test_a_task_that_all_fail_gets_a_group_that_starts_from_the_teachers_prefix(agent, tmp_path):
    options = {"steps": 1, "tasks_per_step": 1, "rollouts": 2, "max_tokens": 4, "agent": agent}
    store, base = tmp_path / "traces.db", tiny.saved(tmp_path / "base")
    made = tracegym.train_grpo(base, Corridor, out=tmp_path / "out", store=store, teacher="expert", **options)
    [metrics] = made.recipe[0].history
    assert (metrics["solve_rate"], metrics["guided_groups"]) == (0, 1)
    solve, *guided = (run for run in tracegym.Store(store).trajectories() if run.tags["stage"] == "guided")
    assert (solve.solved, len(solve.steps), len(guided)) == (True, 3, 2)
    for first, second, *_ in (run.steps for run in guided):
        assert (first.output.content, first.tokens) == ("right", None)
        assert (second.messages[-1].content, second.tokens is None) == ("at 1", False)


def test_a_teacher_that_is_not_there_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="no model folder"):
        tracegym.train_grpo(tiny.saved(tmp_path / "base"), Corridor, out=tmp_path / "out", teacher="./none")
