import json
from collections import Counter
from itertools import count

import pytest

from tracegym import Benchmark, InputError, Task
from tracegym.core.settings import GRPOSettings
from tracegym.trainers.curriculum import open_curriculum
from tracegym.trainers.grpo.health import symptoms

SOLVED, MIXED, FAILED = [True] * 4, [True, False, False, False], [False] * 4


class Ladder(Benchmark):
    def tasks(self, split, seed):
        for number in count():
            yield Task(
                id=str(number), difficulty=1 + number % 3, family=f"{1 + number % 3}{'ab'[number % 2]}"
            )

    def verify(self, task, environment, answer):
        return False


def course(results, steps, state=None, first=1, benchmark=None, **options):
    """The tasks of each step, for a model that gets `results` on a family, and the state at the end."""
    settings = GRPOSettings(**{"curriculum": "adaptive", "steps": steps} | options)
    curriculum = open_curriculum(benchmark or Ladder(), settings, [], state or {})
    drawn = []
    for step in range(first, steps + 1):
        drawn.append(curriculum.draw(step))
        curriculum.learn([(task, results(task.family)) for task in drawn[-1]])
    return drawn, json.loads(json.dumps(curriculum.state()))


def tiers(drawn):
    return [sorted({task.difficulty for task in step}) for step in drawn]


def test_a_tier_opens_once_the_one_below_is_mastered_and_lower_tiers_keep_their_share():
    drawn, _ = course(lambda family: SOLVED if family < "2" else MIXED, 30, revisit=0.25)
    assert tiers(drawn) == [[1]] + [[1, 2]] * 29
    assert Counter(task.difficulty for step in drawn[5:] for task in step) == {1: 50, 2: 150}
    ids = [task.id for step in drawn for task in step]
    assert len(set(ids)) == len(ids)


def test_families_with_mixed_groups_are_drawn_most_and_none_is_given_up():
    drawn, _ = course(lambda family: MIXED if family == "1a" else FAILED, 30)
    families = Counter(task.family for step in drawn[10:] for task in step)
    assert families.keys() == {"1a", "1b"}
    assert families["1b"] / families.total() == pytest.approx(0.15 / 1.3, abs=0.02)


def test_a_tier_that_gives_no_signal_does_not_hold_the_run_for_ever():
    drawn, _ = course(lambda _: FAILED, 7)
    assert [each[-1] for each in tiers(drawn)] == [1, 1, 1, 2, 2, 2, 3]


def test_fixed_stages_follow_their_schedule_or_share_the_steps():
    assert tiers(course(lambda _: MIXED, 6, curriculum="fixed")[0]) == [[1], [1], [2], [2], [3], [3]]
    assert tiers(course(lambda _: MIXED, 3, curriculum="fixed", stages=["3:1", "1,2:2"])[0]) == [
        [3],
        [1, 2],
        [1, 2],
    ]
    assert tiers(course(lambda _: MIXED, 1, curriculum="none")[0]) == [[1, 2, 3]]


@pytest.mark.parametrize(
    "options", [{}, {"curriculum": "none"}, {"curriculum": "fixed", "stages": ["1:2", "2:4"]}]
)
def test_a_curriculum_goes_on_from_its_state_as_if_it_had_not_stopped(options):
    def results(family):
        return SOLVED if family < "2b" else MIXED

    whole, _ = course(results, 6, **options)
    start, state = course(results, 3, **options)
    assert start + course(results, 6, state, first=4, **options)[0] == whole


class Flat(Ladder):
    finite = True

    def tasks(self, split, seed):
        return [Task(id=str(number)) for number in range(3)]


def test_a_few_tasks_with_no_tiers_are_drawn_in_turn_but_cannot_be_staged():
    drawn, _ = course(lambda _: MIXED, 3, benchmark=Flat())
    assert Counter(task.id for step in drawn for task in step) == {"0": 8, "1": 8, "2": 8}
    with pytest.raises(InputError, match="have a difficulty"):
        course(lambda _: MIXED, 3, benchmark=Flat(), curriculum="fixed")


def test_a_family_that_has_left_the_benchmark_is_no_longer_drawn():
    _, state = course(lambda _: SOLVED, 3)
    drawn, _ = course(lambda _: MIXED, 4, state, first=4, benchmark=Flat())
    assert {task.id for task in drawn[0]} == {"0", "1", "2"}


WELL = {"solve_rate": 0.4, "reward": 0.5, "mixed_groups": 0.5, "entropy": 0.3, "truncated": 0.1}


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({}, []),
        ({"mixed_groups": 0}, ["no_signal"]),
        ({"forks": 0}, ["no_forks"]),
        ({"forks": 0, "mixed_groups": 0}, ["no_signal"]),
        ({"forks": 2}, []),
        ({"entropy": 0.01}, ["entropy"]),
        ({"entropy": 0.01, "solve_rate": 0.95, "reward": 1}, []),
        ({"truncated": 0.6}, ["cut_short"]),
        ({"reward": 0.8}, ["reward_without_solves"]),
        ({"reward": 0.8, "solve_rate": 0.7}, []),
    ],
)
def test_each_warning_has_its_own_cause_and_needs_more_than_one_step(later, expected):
    assert [name for name, _ in symptoms([WELL] * 3 + [WELL | later] * 3)] == expected
    assert list(symptoms([WELL] * 5 + [WELL | later])) == []


def test_episodes_that_are_cut_short_in_the_first_steps_are_told_of_only_if_training_ends_so():
    start = [WELL | {"truncated": 0.7}] * 3
    assert list(symptoms(start)) == []
    assert [name for name, _ in symptoms(start, ended=True)] == ["cut_short"]
