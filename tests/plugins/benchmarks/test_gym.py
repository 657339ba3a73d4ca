from itertools import islice

import pytest

import tracegym
from tests.scripted import ScriptedModel, say
from tracegym import InputError, TracegymWarning
from tracegym.core.specs import open_benchmark

ECHO = "gym:tests.games:Echo-v0"


def echo(request):
    return say(f" {request.messages[-1].content.split()[-1]}\n")


def test_splits_are_disjoint_ranges_of_seeds():
    benchmark = open_benchmark(ECHO)
    seeds = {
        split: [
            int(task.id.split("/")[1])
            for seed in range(20)
            for task in islice(benchmark.tasks(split, seed), 50)
        ]
        for split in ("train", "validation", "test")
    }
    assert max(seeds["train"]) < min(seeds["validation"]) <= max(seeds["validation"]) < min(seeds["test"])
    assert max(seeds["test"]) < 2**31
    assert len(set(seeds["train"])) == 1000


def test_the_reply_is_the_action_and_the_seed_fixes_the_episode():
    first, second = ScriptedModel(echo), ScriptedModel(echo)
    for model in (first, second):
        result = tracegym.evaluate(f"{ECHO},rounds=20", model, tasks=3, concurrency=1)
        assert (result.rate, result.settings["max_turns"], len(model.requests)) == (1, 30, 60)
    assert [each.messages for each in first.requests] == [each.messages for each in second.requests]
    assert first.requests[19].messages != first.requests[39].messages


@pytest.mark.parametrize(
    ("spec", "script", "solved"),
    [
        (ECHO, echo, True),
        (ECHO, lambda _: say("1000"), False),
        ("gym:tests.games:OldEcho-v0", echo, True),
        (f"{ECHO},rounds=31", echo, False),
        (f"{ECHO},verdict=false", echo, False),
        (f"{ECHO},verdict=true", lambda _: say("1000"), True),
        ("gym:tests.games:EchoThree-v0", echo, False),
        ("gym:tests.games:EchoThree-v0,rounds=3", echo, True),
    ],
)
def test_what_counts_as_a_solve(spec, script, solved):
    [result] = tracegym.evaluate(spec, ScriptedModel(script), tasks=1).results
    assert (result.status, result.solved) == ("done", solved)


def test_an_unknown_action_is_an_ordinary_step():
    model = ScriptedModel(lambda request: say("Hmm, é?") if len(request.messages) == 2 else echo(request))
    with pytest.warns(TracegymWarning, match="taken for an unknown action"):
        assert tracegym.evaluate(ECHO, model, tasks=1).rate == 1
    _, first, _, again = model.requests[1].messages
    assert again.content == f"That is not an action (AssertionError).\n{first.content}"


def test_an_environment_that_raises_fails_its_episode():
    with pytest.warns(TracegymWarning, match="unlucky"):
        result = tracegym.evaluate(ECHO, ScriptedModel(lambda _: say("666")), tasks=2)
    assert (result.tasks, result.rate) == (2, 0)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("gym", "Write gym:ID"),
        (f"{ECHO},fast", "Write gym:ID"),
        ("gym:Nowhere-v0", "gym:PACKAGE:Nowhere-v0"),
        ("gym:no_such_package:Maze-v0", "no_such_package"),
        (f"{ECHO},colour=red", "colour"),
        ("gym:CartPole-v1", "not played in text"),
    ],
)
def test_what_cannot_be_played_is_refused_with_the_cause(spec, cause):
    with pytest.raises(InputError, match=cause):
        open_benchmark(spec)
