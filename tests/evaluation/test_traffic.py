"""A deployed app's calls, added up: the figures, their prices, drift, and `traces stats`."""

import json
import random
from datetime import datetime
from itertools import count

import pytest
from click.testing import CliRunner

from tests.memory import peak_bytes
from tests.recorders.samples import play
from tracegym import Store
from tracegym.app.cli import main
from tracegym.core.checkpoint import Calibration, Checkpoint
from tracegym.core.errors import InputError
from tracegym.core.message import Message, ToolCall
from tracegym.core.trajectory import Reply, Step, Task, Trajectory, Usage
from tracegym.evaluation.agreement import agreement_of
from tracegym.evaluation.drift import Count, drift
from tracegym.evaluation.prices import Prices
from tracegym.evaluation.statistics import wilson
from tracegym.evaluation.traffic import RunCalls, parse_since, traffic_of

MONDAY, DAY = datetime(2026, 3, 2, 12).timestamp(), 86400
USAGE = Usage(prompt_tokens=1000, completion_tokens=100)
PRICES = Prices({"big": (2, 10)})  # $0.003 a reply
_ids = count()


def added_up(runs, agreement=agreement_of, **options):
    return traffic_of((RunCalls.of(each, agreement) for each in runs), **options)


def calling(name):
    return Message(role="assistant", tool_calls=[ToolCall(id="1", name=name, arguments="{}")])


def step(route=None, agrees=None, small="hf:small", **fields):
    """The big model takes 2 s and the small one 0.1 s. With `agrees`, both replied."""
    models = [{"model": "big", "seconds": 2.0}, {"model": small, "seconds": 0.1}]
    first, other = reversed(models) if route == "kept" else models
    second = None if agrees is None else Reply(output=calling("a" if agrees else "b"), usage=USAGE, **other)
    usual = {"output": calling("a"), "usage": USAGE, "route": route, "second": second}
    return Step(messages=[], **usual | first | fields)


def run(*steps, day=0, **fields):
    return Trajectory(id=str(next(_ids)), status="done", steps=steps, started_at=MONDAY + day * DAY, **fields)


def runs(number, *steps, day=0):
    return [run(*steps, day=day) for _ in range(number)]


def test_second_replies_cost_money_and_a_fallback_waits_for_both_models():
    steps = step("kept"), step("kept", True), step("unsure", False), step("too_long")
    found = added_up([run(*steps)], price=PRICES)
    total, big, small = found.total, found.by_model["big"], found.by_model["hf:small"]
    assert (total.calls, total.second_replies, total.prompt_tokens) == (4, 2, 6000)
    assert (total.cost, big.cost, small.cost) == pytest.approx((0.009, 0.009, 0))
    assert (total.median_seconds, total.p95_seconds, big.p95_seconds) == (0.1, 2.1, 2.0)
    assert (small.fallback.count, small.fallback.of, big.fallback) == (2, 4, None)
    assert small.fallback_reasons == {"unsure": 1, "too_long": 1}
    assert {kind: each.rate for kind, each in small.agreement.items()} == {"kept": 1, "fell_back": 0}


@pytest.mark.parametrize("unknown", [{"model": "nobody-lists-this"}, {"usage": None}, {"usage": Usage()}])
def test_an_unknown_cost_is_not_zero(unknown):
    total = added_up([run(step(), step(**unknown))], price=PRICES).total
    assert (total.cost, total.known_cost, total.unpriced) == (None, pytest.approx(0.003), 1)


def test_the_interval_goes_by_run_and_free_text_and_skipped_calls_are_apart():
    alike, asked = [step("shadowed", True)] * 10, count()
    found = added_up(
        [
            *runs(9, *alike),
            run(*[step("shadowed", False)] * 10),
            run(step("skipped"), step("shadowed", True)),
        ],
        agreement=lambda each: None if next(asked) == 100 else each.output == each.second.output,
    ).total
    assert found.agreement["shadowed"].ci95 == pytest.approx(wilson(9, 10))
    assert (found.agreement["shadowed"].of, found.free_text, found.fallback) == (100, 1, None)
    assert (found.skipped.count, found.skipped.of) == (1, 102)


def test_weeks_are_iso_weeks_and_since_goes_by_each_call():
    new_year = datetime(2027, 1, 1, 12).timestamp()
    undated = Trajectory(id="undated", steps=[step(), step(started_at=1e300)])
    given = [undated, run(step(), step(started_at=new_year)), run(step(), day=6), run(step(), day=7)]
    weeks = {name: each.calls for name, each in added_up(given).by_week.items()}
    assert list(weeks.items()) == [("2026-W10", 2), ("2026-W11", 1), ("2026-W53", 1), ("undated", 2)]
    assert list(added_up(given, since=parse_since("2026-03-09")).by_week) == ["2026-W11", "2026-W53"]
    assert parse_since("7d", MONDAY) == parse_since("1W", MONDAY) == MONDAY - 7 * DAY
    assert parse_since("2026-W11") == parse_since("2026-03-09")


def test_only_the_apps_own_runs_count():
    task = Task(id="t", split="test")
    others = run(step(), task=task, tags={"stage": "eval"}), run(step(), origin="synthetic")
    found = added_up([*others, run(step(), tags={"stage": "prod"}), run(step(), origin="imported")])
    assert (found.runs, found.left_out, found.total.calls) == (2, 2, 2)


def test_latency_is_within_a_hundredth_and_memory_does_not_grow_with_the_calls():
    draw = random.Random(0)
    seconds = [draw.lognormvariate(0, 0.3) for _ in range(3000)]

    def total_of(some):
        return added_up((run(step("kept", seconds=each)) for each in some), price=PRICES).total

    assert peak_bytes(lambda: total_of(seconds)) < 1.5 * peak_bytes(lambda: total_of(seconds[:1000]))
    total = total_of(seconds)
    exact = sorted(seconds)[1499], sorted(seconds)[2849]
    assert (total.median_seconds, total.p95_seconds) == pytest.approx(exact, rel=0.01)


GOOD, BAD = step("kept", True), step("kept", False)


@pytest.mark.parametrize(
    ("later", "promise", "said"),
    [
        (
            runs(15, GOOD, day=30) + runs(5, BAD, day=30),
            0.98,
            "15 of 20 calls (75.0%), which is less than the 98%",
        ),
        (runs(15, GOOD, day=30) + runs(5, BAD, day=30), None, "(75.0%), down from 100.0% before"),
        (runs(20, step("unsure", True), day=30), 0.98, "fell back in 20 of 20 calls (100.0%), up from 0.0%"),
        (runs(5, BAD, day=25) + runs(5, BAD, day=30), 0.98, "Since 2026-03-27"),
        # Too few on any one day.
        ([each for day in range(24, 31) for each in (run(BAD, day=day), run(GOOD, day=day))], 0.9, "Since"),
        (runs(7, GOOD, day=30) + runs(1, BAD, day=30), 0.98, None),
        # One run that went wrong throughout is one piece of evidence.
        (runs(20, *[GOOD] * 10, day=30) + runs(1, *[BAD] * 10, day=30), 0.98, None),
        # It was trained again.
        (runs(20, BAD, day=27) + runs(100, GOOD, day=30), 0.98, None),
    ],
)
def test_drift_is_said_when_it_is_more_than_chance(later, promise, said):
    signs = added_up(runs(200, GOOD) + later, price=PRICES, promise=lambda _: promise).drift
    assert [said in sign for sign in signs] == ([True] if said else [])


def test_a_model_that_just_keeps_its_promise_seldom_raises_an_alarm():
    draw, alarms = random.Random(1), 0
    days = [datetime.fromtimestamp(MONDAY + day * DAY).date() for day in range(40)]
    for _ in range(300):
        wrong = {day: Count(sum(draw.random() < 0.02 for _ in range(20)), 20, 20) for day in days}
        alarms += any(drift("small", wrong, {}, 0.98))
    assert alarms <= 15


@pytest.mark.heavy
def test_listed_prices_are_litellms_own(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    for name in "gpt-4o-mini", "openai/gpt-5", "anthropic/claude-sonnet-4-5", "gemini/gemini-2.5-pro":
        for tokens in 1000, 300_000:
            theirs = sum(litellm.cost_per_token(model=name, prompt_tokens=tokens, completion_tokens=100))
            usage = Usage(prompt_tokens=tokens, completion_tokens=100)
            assert Prices()(f"litellm:{name}", usage) == pytest.approx(theirs)


def test_a_given_price_comes_first_and_another_providers_is_not_borrowed():
    prices = Prices.parse(["gpt-4o=1,10", "hf:a=b=1,0", "mine=0,0"])
    assert prices("litellm:openai/gpt-4o", USAGE) == prices("gpt-4o", USAGE) == 0.002
    assert (prices("hf:a=b", USAGE), prices("vllm:x", None), prices("mine", None)) == (0.001, 0, 0)
    assert Prices()("litellm:hosted_vllm/gpt-4o", USAGE) is None
    for text in "gpt-4o", "gpt-4o=1", "=1,2", "a=-1,2", "a=nan,1", "a=1,inf", "a=1,2,3":
        with pytest.raises(InputError, match="MODEL=INPUT,OUTPUT"):
            Prices.parse([text])


def test_stats_prints_the_figures_and_holds_a_checkpoint_to_its_promise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").mkdir()
    calibration = Calibration(threshold=0.5, agreement=0.95, calls=100)
    Checkpoint(base_model="b", calibration=calibration).write(tmp_path / "small")
    with Store("traces.db") as store:
        play(store, run(step("failed"), day=-7), *runs(4, GOOD), *runs(4, BAD))

    def stats(*options):
        return CliRunner().invoke(main, ["traces", "stats", *options])

    said = " ".join(stats().stdout.split())
    assert "trajectories 9" in said and "big 1 8 9,000 900 unknown 2.00 s" in said
    assert "50% of 8 (21.5% to 78.5%)" in said and "1 because it failed" in said
    assert "Drift: Since 2026-03-02" in said and "the 95% that was promised" in said
    found = json.loads(stats("--json", "--since=2026-03-01", "--price=big=2,10", "--promise=0.5").stdout)
    assert (found["trajectories"], found["traffic"]["runs"], found["traffic"]["drift"]) == (9, 8, [])
    assert found["traffic"]["total"]["cost"] == pytest.approx(0.024)
    assert "no calls since 2100-01-01" in stats("--since=2100-01-01").stdout
    for bad in "--since=last week", "--since=7", "--since=", "--promise=98", "--promise=nan", "--price=big":
        assert stats(bad).exit_code == 2
