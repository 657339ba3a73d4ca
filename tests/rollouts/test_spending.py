"""The cap holds whatever is in flight, and a cache's tokens have their own prices."""

import asyncio
import json
import sys
import warnings

import pytest

import tracegym
from tests.scripted import say
from tests.teacher import Raw, completion, teacher_server
from tracegym import Message, Request, Step, Task
from tracegym.core.errors import InfraError
from tracegym.core.trajectory import Sampling, Usage
from tracegym.rollouts.spending import Budget, Metered, price_of

#: A token costs a cent.
CENT = (1e4, 1e4)


class Counting:
    """Counts the prompt's tokens as it is told, and writes the longest reply that it may."""

    name = "counting"

    def __init__(self, prompt_tokens=10, seconds=0.0, finish="stop"):
        self.prompt_tokens, self.seconds, self.finish = prompt_tokens, seconds, finish
        self.flying, self.at_once, self.limits = 0, 0, []

    async def complete(self, request):
        self.limits.append(limit := request.sampling.max_tokens)
        self.flying += 1
        self.at_once = max(self.at_once, self.flying)
        await asyncio.sleep(self.seconds)
        self.flying -= 1
        usage = Usage(prompt_tokens=self.prompt_tokens, completion_tokens=limit or 1)
        return Step.answering(request, say("a"), usage=usage, finish_reason=self.finish)


def spend(model, cap, limits, patience=60):
    budget = Budget(cap, None, lambda _: None)
    metered = Metered(model, price_of(model, CENT), budget)

    async def together():
        user = Message(role="user", content="Hi")
        requests = [Request(messages=[user], sampling=Sampling(max_tokens=each)) for each in limits]
        calls = [asyncio.wait_for(metered.complete(each), patience) for each in requests]
        return await asyncio.gather(*calls, return_exceptions=True)

    return budget, asyncio.run(together())


def test_calls_in_flight_run_together_and_stay_under_the_cap():
    model = Counting(seconds=0.05)
    budget, _ = spend(model, 20, [1] + [300] * 30)
    assert (budget.spent, budget.reached) == (pytest.approx(0.11 + 6 * 3.1), True)
    assert model.at_once > 1


def test_a_server_that_counts_more_than_it_was_sent_stays_under_the_cap_too():
    assert spend(Counting(prompt_tokens=499, seconds=0.05), 22, [1] * 30)[0].spent == 20


def test_a_call_that_could_pass_the_cap_is_not_sent_and_its_cost_is_named(capsys):
    model = Counting()
    budget, [error] = spend(model, 5, [500])
    assert (model.limits, budget.spent, type(error)) == ([], 0, InfraError)
    assert "could cost $5.85" in capsys.readouterr().err


def test_a_call_that_was_given_up_is_still_paid_for():
    assert spend(Counting(seconds=60), 20, [300], patience=0.05)[0].spent > 3.1


def test_a_reply_with_no_limit_gets_one_under_a_cap_and_is_not_cut_in_silence():
    model = Counting(finish="length")
    [capped], [free] = (spend(model, cap, [None])[1] for cap in (100, None))
    assert (model.limits, type(free)) == ([4096, None], Step)
    assert "Set max_tokens" in str(capped)


class One(tracegym.Benchmark):
    def tasks(self, split, seed):
        return [Task(id="1", prompt="Say a.")]

    def verify(self, task, environment, answer):
        return answer == "a"


def test_cache_writes_and_reads_have_their_listed_prices(serve, monkeypatch, tmp_path):
    lifetimes = {"ephemeral_5m_input_tokens": 2000, "ephemeral_1h_input_tokens": 1000}
    usage = {"input_tokens": 10, "output_tokens": 20, "cache_creation": lifetimes}
    usage |= {"cache_creation_input_tokens": 3000, "cache_read_input_tokens": 500}
    reply = {"id": "1", "type": "message", "role": "assistant", "model": "claude", "usage": usage}
    reply |= {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn"}
    server = serve(lambda _: Raw(200, json.dumps(reply)), teacher_server)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    monkeypatch.setenv("ANTHROPIC_API_BASE", server.url)
    store = tmp_path / "s.db"
    with warnings.catch_warnings(record=True, action="always") as warned:
        result = tracegym.collect(One, "litellm:anthropic/claude-sonnet-4-5", store=store, max_cost=1)
    listed = sys.modules["litellm"].model_cost["claude-sonnet-4-5"]
    assert result.cost == pytest.approx(
        10 * listed["input_cost_per_token"]
        + 20 * listed["output_cost_per_token"]
        + 2000 * listed["cache_creation_input_token_cost"]
        + 1000 * listed["cache_creation_input_token_cost_above_1hr"]
        + 500 * listed["cache_read_input_token_cost"]
    )
    [run] = tracegym.open_traces(store).trajectories()
    assert run.steps[0].usage == Usage(prompt_tokens=3510, completion_tokens=20)
    assert not [each for each in warned if "not recorded" in str(each.message)]


def test_a_cache_write_costs_more_than_the_input_price_that_was_given(serve, tmp_path):
    usage = {"prompt_tokens": 100, "completion_tokens": 0}
    usage["prompt_tokens_details"] = {"cache_write_tokens": 80}
    serve(lambda _: Raw(200, completion({"role": "assistant", "content": "a"}, usage=usage)), teacher_server)
    prices = {"input_price": 1e4, "output_price": 1e4}
    assert tracegym.collect(One, "litellm:openai/mine", store=tmp_path / "s.db", **prices).cost == 1.2
