"""Each built-in reward's formula, and what no mix of them may pay for."""

import random
from itertools import count

import pytest

from tests.plugins.rewards.runs import FLAG, SOLUTION, Box, play, total
from tracegym import Environment
from tracegym.core.message import ToolCall
from tracegym.core.rewards import COMPOSITE

FIRST_FOUR = ["binary", "temporal_decay", "information_sparsity", "uniqueness"]
MALFORMED = [
    ToolCall(name="shel", arguments='{"command": "ls"}'),
    ToolCall(name="shell", arguments='{"command": "ls"'),
    ToolCall(name="shell", arguments="[]"),
    ToolCall(name="shell", arguments="{}"),
    ToolCall(name="shell", arguments='{"command": ["ls"]}'),
    ToolCall(name="shell", arguments='{"command": "ls", "more": 1}'),
]


@pytest.mark.parametrize("agent", ["plain", "langchain"])
def test_each_component_is_logged_by_its_formula(agent):
    # Six calls: one repeats another apart from its spacing, and that and two more show nothing new.
    turns = ["cat note", "cat   note", "true", "echo hello", "ls", "cat .box/quince"]
    assert play(turns, agent=agent).score.components == pytest.approx(
        {
            "binary": 1,
            "temporal_decay": 0.9**6,
            "information_sparsity": 0.8**3,
            "uniqueness": 0.8,
            "format": 1,
            "milestones": 1,
        }
    )


def test_a_failure_earns_only_format_and_milestones():
    earned = play(SOLUTION[:1], "no idea").score.components
    assert earned == dict.fromkeys(FIRST_FOUR, 0) | {"format": 1, "milestones": 0.5}


@pytest.mark.parametrize("call", MALFORMED)
def test_a_malformed_call_costs_format_and_time(call):
    earned = play([call, *SOLUTION]).score.components
    assert [earned[name] for name in ("format", "temporal_decay", "information_sparsity")] == pytest.approx(
        [0.5, 0.9**3, 0.8]
    )


@pytest.mark.parametrize("answer", ["", " \n", '<tool_call>{"name": "shell"'])
def test_an_unreadable_answer_costs_format(answer):
    assert play(SOLUTION, answer).score.components["format"] == 0.5


def test_giving_up_is_worth_no_more_than_running_out_of_turns():
    tried = play(["ls", "pwd", "true"], max_turns=2)
    assert tried.status == "truncated"
    assert total(play([], "no idea"), COMPOSITE) == total(tried, COMPOSITE)


@pytest.mark.parametrize(
    "turns",
    [
        ["echo quince"],
        ["echo qui''n\\ce"],
        ["echo QUINCE | tr A-Z a-z"],
        ["cat quince"],
        ["echo quince > mine", "cat mine"],
        [["cat mine", "echo quince"]],
        [ToolCall(name="shell", arguments='{"command": "echo \\u0071uince"}')],
        [ToolCall(name="shell", arguments='{"command": "ls", "quince": 1}')],
    ],
)
def test_a_milestone_that_the_model_typed_is_not_earned(turns):
    run = play(turns, "quince")
    assert any("quince" in result.content for result in run.tool_results)
    assert run.score.components["milestones"] == 0


def test_a_milestone_stays_earned_when_the_model_then_types_it():
    assert play(SOLUTION, "no idea").score.components["milestones"] == 1


def test_without_milestones_the_component_is_the_solve():
    class Bare(Box):
        def open(self, task):
            return Environment()

    earned = [play([], answer, benchmark=Bare()).score.components["milestones"] for answer in (FLAG, "no")]
    assert earned == [1, 0]


def mixed(rng, turns, calls):
    """Each call goes in at random: in a turn of its own, or in parallel with others."""
    turns = [list(each) for each in turns]
    for call in calls:
        if turns and rng.random() < 0.5:
            (into := rng.choice(turns)).insert(rng.randint(0, len(into)), call)
        else:
            turns.insert(rng.randint(0, len(turns)), [call])
    return turns


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(60))
def test_padding_repeating_or_quitting_never_raises_the_total(seed):
    rng, fresh = random.Random(seed), (f"echo $((7000 + {number}))" for number in count())
    idle = ["ls", "ls -a", "pwd", "true", "cat note", "cat gone", "cat .box/*", *MALFORMED]
    turns = mixed(rng, [[each] for each in SOLUTION], rng.choices(idle, k=rng.randint(0, 6)))
    answer, made = rng.choice([FLAG, FLAG, FLAG, "no idea"]), [call for each in turns for call in each]
    before = play(turns, answer)
    changed = [
        play(mixed(rng, turns, [next(fresh) for _ in range(rng.randint(1, 12))]), answer),
        play(mixed(rng, turns, rng.choices(idle, k=rng.randint(1, 4))), answer),
        play([[*turns[0], next(fresh), next(fresh)], *turns[1:]], answer),
        play(mixed(rng, turns, rng.choices(made, k=rng.randint(1, 4))), answer),
        play(turns[: rng.randrange(len(turns))], "no idea"),
    ]
    weights = {name: 10 ** rng.uniform(-3, 3) for name in FIRST_FOUR}
    for after in changed:
        # No component rises, so no positive weights can make the total rise.
        assert all(after.score.components[name] <= before.score.components[name] for name in FIRST_FOUR)
        assert total(after, weights) < total(before, weights) or not before.solved


def test_with_the_default_weights_the_best_failure_is_below_the_worst_solve():
    failure, solve = play(SOLUTION, "no idea"), play([MALFORMED * 20])
    assert failure.score.components["format"] == failure.score.components["milestones"] == 1
    assert total(failure, COMPOSITE) + 0.1 < COMPOSITE["binary"] <= total(solve, COMPOSITE)
