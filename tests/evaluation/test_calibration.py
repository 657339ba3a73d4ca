import math
import random

import pytest
from scipy.stats import binom

from tests.scripted import call, say
from tests.stores import LOOKUP
from tracegym import Step
from tracegym.core.checkpoint import Calibration
from tracegym.core.trajectory import Tokens
from tracegym.evaluation.calibration import Call, _chance_of_so_few, route_of, threshold_for

PROSE = "The address belongs to the office, so nothing more needs doing."


def flawless(runs, each=1):
    return [Call(run, 0.9 + (run * each + at) * 1e-6, True) for run in range(runs) for at in range(each)]


def test_it_takes_149_flawless_runs_to_promise_98_percent():
    enough, short = threshold_for(flawless(149), 0.98), threshold_for(flawless(148), 0.98)
    assert (enough.threshold, enough.kept, enough.agreed, enough.shortfall) == (0.9, 149, 149, None)
    assert short.threshold is None
    assert "at least 149" in short.shortfall
    assert "record 1,788 or more" in short.shortfall


def test_many_calls_of_a_few_runs_are_too_little():
    assert "worth 20" in threshold_for(flawless(20, each=100), 0.98).shortfall


def test_the_threshold_leaves_out_the_unsure_mistakes():
    unsure = [Call(-at - 1, at / 1000, at % 2 == 0) for at in range(500)]
    found = threshold_for([*flawless(500), *unsure], 0.98)
    assert 500 <= found.kept <= 510
    assert found.calls == 1000


def test_the_threshold_is_not_lowered_for_mistakes_alone():
    found = threshold_for([*flawless(500), Call("odd", 0.2, False)], 0.98)
    assert (found.threshold, found.kept, found.agreed) == (0.9, 500, 500)


def test_one_sure_mistake_does_not_spoil_a_large_sample():
    assert threshold_for([Call("odd", 1.0, False), *flawless(2000)], 0.98).kept == 2001


@pytest.mark.parametrize(
    ("calls", "said"),
    [
        ([], "worth 0"),
        ([Call(run, None, True) for run in range(300)], "cut off, malformed or free text"),
        ([Call(run, 0.5, run % 10 > 0) for run in range(300)], "300 surest validation replies disagreed 30"),
    ],
)
def test_with_no_threshold_it_says_what_is_missing(calls, said):
    found = threshold_for(calls, 0.98)
    assert found.threshold is None
    assert said in found.shortfall


def test_the_binomial_tail_is_scipys():
    for wrong, trials in [(0, 149), (3, 400), (70, 5000)]:
        assert _chance_of_so_few(wrong, trials, 0.02) == pytest.approx(binom.cdf(wrong, trials, 0.02))


def failures(draws, runs, error, lengths, together, agreement=0.9):
    """The share of draws whose threshold breaks its promise, and the share that have one.

    A confidence is uniform, and `error` is the chance of a mistake at each. In a run whose calls go
    `together`, they share one confidence and one outcome.
    """
    rng, broken, promised = random.Random(0), 0, 0
    for _ in range(draws):
        calls = []
        for run in range(runs):
            drawn = None
            for _ in range(rng.choice(lengths)):
                if not (together and drawn):
                    drawn = (sure := rng.random()), rng.random() >= error(sure)
                calls.append(Call(run, *drawn))
        if (low := threshold_for(calls, agreement).threshold) is not None:
            promised += 1
            kept = [low + (1 - low) * (at + 0.5) / 200 for at in range(200)]
            broken += sum(map(error, kept)) / 200 > 1 - agreement
    return broken / draws, promised / draws


WORLDS = {
    "just short everywhere": lambda miss: lambda sure: 1.01 * miss,
    "better when sure": lambda miss: lambda sure: 4 * miss * (1 - sure),
    "worse when sure": lambda miss: lambda sure: 1.5 * miss * sure,
    "a cliff": lambda miss: lambda sure: 0.5 if sure < 0.3 else miss / 4,
}


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(("lengths", "together"), [([1], False), ([1, 2, 12], True)])
def test_the_promise_fails_in_at_most_five_percent_of_draws(world, lengths, together):
    draws = 300
    broken, promised = failures(draws, 150, WORLDS[world](0.1), lengths, together)
    assert broken <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / draws)
    assert promised > 0.2 or world != "a cliff"


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("runs", [200, 1000])
@pytest.mark.parametrize(("lengths", "together"), [([1], False), ([1, 2, 12], True)])
def test_the_default_promise_holds_in_a_large_simulation(world, runs, lengths, together):
    draws = 1000
    broken, promised = failures(draws, runs, WORLDS[world](0.02), lengths, together, agreement=0.98)
    print(f"{world}, {runs} runs of {lengths} calls: {promised:.1%} promise, {broken:.2%} fail")
    assert broken <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / draws)


@pytest.mark.parametrize(
    ("reply", "fields", "route"),
    [
        (call("lookup", n=1), {}, "kept"),
        (say("benign"), {}, "kept"),
        (say("benign"), {"tokens": Tokens(prompt=[1], completion=[2], logprobs=[-0.2])}, "unsure"),
        (say("benign"), {"tokens": None}, "unsure"),
        (say("ben"), {"finish_reason": "length"}, "cut_off"),
        (call("lookup"), {}, "malformed"),
        (call("unknown", n=1), {}, "malformed"),
        (say('<tool_call>{"name": '), {}, "malformed"),
        (say(""), {}, "malformed"),
        (say(PROSE), {}, "free_text"),
    ],
)
def test_only_a_sure_and_whole_reply_is_kept(reply, fields, route):
    sure = {"tokens": Tokens(prompt=[1], completion=[2, 3], logprobs=[-0.01, -0.02])}
    step = Step(messages=[], tools=[LOOKUP], output=reply, **sure | fields)
    calibration = Calibration(threshold=0.9, agreement=0.98, calls=200)
    assert route_of(step, calibration) == route
    judged = route_of(step, calibration.model_copy(update={"free_text": True}))
    assert judged == ("kept" if route == "free_text" else route)
    assert route_of(step, calibration.model_copy(update={"threshold": None})) != "kept"
