import asyncio
import gc
import random
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import chisquare

import tracegym
from tests import tiny
from tests.core.chat.families import SHELL, TASK, user
from tracegym import InfraError, InputError, LimitError, Request, Sampling
from tracegym.core.settings import SFTSettings
from tracegym.engine import resources
from tracegym.engine.sampler import scheduler, tree_decoder
from tracegym.engine.sampler.generation import Draw, Generation, SamplingRule, choose
from tracegym.engine.sampler.model import HFModel
from tracegym.engine.tree.trie import shared_length
from tracegym.trainers.policy import Policy

CONVERSATIONS = [[*TASK, user(text)] for text in ("a", "a", "a b", "tool " * 9, "x y z " * 30)]


def completions(steps):
    return [step.tokens.completion for step in steps]


def count_tokens(model):
    """The length of each forward pass's input, from now on."""
    passes = []
    model.network.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: passes.append(ids[0].numel())
    )
    return passes


@pytest.mark.heavy
@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_greedy_batch_equals_transformers_generate(architecture, device):
    model, (plain, _) = tiny.model(architecture, device), tiny.network(architecture, device)
    for _ in range(2):  # the second time from the cache, with drafts from the first
        for step in tiny.ask(model, CONVERSATIONS, max_tokens=12):
            prompt = torch.tensor([step.tokens.prompt], device=device)
            stops = list(model.chat.stop_ids)
            made = plain.generate(
                prompt, max_new_tokens=12, do_sample=False, eos_token_id=stops, pad_token_id=0
            )
            assert step.tokens.completion == made[0, prompt.shape[1] :].tolist()


def test_concurrent_requests_share_passes_and_later_turns_reuse_the_cache():
    model = tiny.model(drafting=False)
    passes = count_tokens(model)
    steps = tiny.ask(model, [[user("x y z " * 30)]] * 16, temperature=1.0, max_tokens=40)
    assert len(passes) < sum(map(len, completions(steps))) / 4
    passes.clear()
    [step] = tiny.ask(model, [[user("x y z " * 30 + "again")]], max_tokens=1)
    assert sum(passes) < len(step.tokens.prompt) / 4


def test_a_small_cache_and_a_long_prompt_give_the_same_replies():
    conversations = [*CONVERSATIONS, [user("q r s " * 400)]]
    expected = completions(tiny.ask(tiny.model(drafting=False), conversations, temperature=1.0, max_tokens=8))
    for size in (16, 1300):
        small = tiny.model(cache_tokens=size)
        assert completions(tiny.ask(small, conversations, temperature=1.0, max_tokens=8)) == expected


def test_drafts_save_passes_and_change_no_sample():
    plain, drafting = tiny.model(drafting=False), tiny.model()
    expected = completions(tiny.ask(plain, CONVERSATIONS, temperature=0.3, max_tokens=30))
    passes = count_tokens(drafting)
    for _ in range(3):
        passes.clear()
        assert completions(tiny.ask(drafting, CONVERSATIONS, temperature=0.3, max_tokens=30)) == expected
    assert len(passes) < 20


@pytest.mark.parametrize("cut", [{}, {"top_k": 3}, {"top_p": 0.5}])
def test_samples_follow_the_models_distribution(cut):
    model, (plain, _) = tiny.model(), tiny.network()
    steps = tiny.ask(model, [TASK] * 600, temperature=0.3, max_tokens=1, **cut)
    logits = plain(torch.tensor([steps[0].tokens.prompt])).logits[0, -1].detach()
    chances, tokens = torch.softmax(logits.double() / 0.3, -1).sort(descending=True)
    kept = cut.get("top_k") or (int((chances.cumsum(0) < 0.5).sum()) + 1 if cut else len(chances))
    chances, seen = chances[:kept] / chances[:kept].sum(), Counter(each[0] for each in completions(steps))
    assert set(seen) <= set(tokens[:kept].tolist())
    head = min(kept - 1, 5)
    observed = [seen[token] for token in tokens[:head].tolist()]
    expected = [*(600 * chances[:head]).tolist(), 600 * chances[head:].sum().item()]
    assert chisquare([*observed, 600 - sum(observed)], expected).pvalue > 0.001


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_new_weights_answer_as_a_cold_start_does(lora_rank):
    warm, cold = (Policy(tiny.model(), SFTSettings(lora_rank=lora_rank)) for _ in range(2))
    [before] = tiny.ask(warm.model, [TASK], max_tokens=10)
    for policy in (warm, cold):
        with policy.model.updating():
            tiny.nudge(policy.network, 0.1)
    [after], [expected] = (tiny.ask(policy.model, [TASK], max_tokens=10) for policy in (warm, cold))
    assert before.tokens.completion != after.tokens.completion == expected.tokens.completion
    assert after.tokens.logprobs == pytest.approx(expected.tokens.logprobs, abs=1e-4)
    assert after.policy_version == before.policy_version + 1


def test_an_idle_thread_does_not_keep_a_model_that_nobody_holds(monkeypatch):
    monkeypatch.setattr(scheduler, "_IDLE_SECONDS", 20)
    model, before = tiny.model(), set(threading.enumerate())
    tiny.ask(model, [TASK], max_tokens=3)
    [thread] = (each for each in set(threading.enumerate()) - before if each.name == "tracegym-sampler")
    cache = weakref.ref(model._scheduler._decoder._cache)
    del model
    for _ in range(100):  # the last pass may not have returned yet
        gc.collect()
        if cache() is None:
            break
        time.sleep(0.05)
    assert cache() is None and thread.is_alive()


def test_it_serves_several_threads_each_with_its_own_loop():
    model = tiny.model()
    with ThreadPoolExecutor(5) as pool:
        apart = list(pool.map(lambda each: tiny.ask(model, [each], max_tokens=6)[0], CONVERSATIONS))
    assert completions(apart) == completions(tiny.ask(tiny.model(), CONVERSATIONS, max_tokens=6))


def test_a_stop_string_ends_the_reply_and_is_left_out():
    model = tiny.model()
    [whole] = tiny.ask(model, [TASK], max_tokens=20)
    text = model.tokenizer.decode(whole.tokens.completion)
    stop = next(
        letter for letter in text[3:] if letter.isascii() and letter.isalpha() and letter not in text[:3]
    )
    [cut] = tiny.ask(model, [TASK], max_tokens=20, stop=[stop])
    assert (whole.finish_reason, cut.finish_reason) == ("length", "stop")
    assert cut.output.content.strip() == text.partition(stop)[0].strip()


@pytest.mark.parametrize(
    "fields",
    [{"sampling": Sampling(frequency_penalty=1)}, {"sampling": Sampling(max_tokens=0)}],
)
def test_what_cannot_be_honoured_is_refused(fields):
    with pytest.raises(InputError, match="cannot honour"):
        asyncio.run(tiny.model().complete(Request(messages=TASK, tools=SHELL, **fields)))


def test_a_prompt_past_the_context_is_a_limit():
    model = HFModel(*tiny.network(max_position_embeddings=64), name="hf:short")
    with pytest.raises(LimitError, match="holds 64"):
        tiny.ask(model, [[user("x " * 100)]])


def test_a_failed_pass_is_an_infra_error_and_the_next_request_works():
    model, failures = tiny.model(), [MemoryError("no room")]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    model.network.get_input_embeddings().register_forward_hook(fail_once)
    with pytest.raises(InfraError, match="no room"):
        tiny.ask(model, [TASK], max_tokens=3)
    assert completions(tiny.ask(model, [TASK], max_tokens=3)) == completions(
        tiny.ask(tiny.model(), [TASK], max_tokens=3)
    )


def test_a_cancelled_request_leaves_the_batch():
    model = tiny.model(drafting=False)
    passes = count_tokens(model)

    async def cancel_then_ask():
        endless = asyncio.create_task(
            model.complete(Request(messages=TASK, sampling=Sampling(max_tokens=4000)))
        )
        while not passes:
            await asyncio.sleep(0.001)
        assert endless.cancel()
        await model.complete(Request(messages=[user("b")], sampling=Sampling(max_tokens=6)))

    asyncio.run(cancel_then_ask())
    assert passes[-2:] == [1, 1]


def test_a_request_that_is_cancelled_while_sampling_is_held_gets_no_pass():
    model = tiny.model(drafting=False)
    dropped, kept = (Generation([1, token], 1, lambda _: False) for token in (2, 3))
    with model._scheduler.held():
        model._scheduler.submit(dropped)
        time.sleep(0.1)  # for the thread to wake and wait
        dropped.done.cancel()
        model._scheduler.submit(kept)
    kept.done.result(30)
    assert (len(dropped.completion), len(kept.completion)) == (0, 1)


def test_longrope_is_held_to_the_length_at_which_its_rotations_change():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    parts = tiny.network("phi3", original_max_position_embeddings=40, rope_parameters=rope)
    with pytest.raises(LimitError, match="holds 40"):
        tiny.ask(HFModel(*parts, name="hf:phi"), [[user("x " * 100)]])


def test_a_reply_that_outlasts_the_episode_is_the_policys_failure():
    model = tiny.model()
    model.network.get_input_embeddings().register_forward_hook(lambda *_: time.sleep(0.1))
    evaluation = tracegym.evaluate(tiny.Coin, model, tasks=1, timeout=0.3)
    assert (evaluation.statuses, evaluation.rate) == ({"truncated": 1}, 0)
    assert "time limit" in evaluation.results[0].error


def test_whole_replies_follow_the_models_distribution_with_drafting_on():
    model, (plain, _), passes = tiny.model(), tiny.network(), []
    model.network.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0][0]))
    for _ in range(3):  # the drafter learns the likeliest reply, and so guesses it
        [likeliest] = completions(tiny.ask(model, [TASK], max_tokens=3))
    passes.clear()
    steps = tiny.ask(model, [TASK] * 600, temperature=0.25, max_tokens=3)
    guess = likeliest[:2]
    assert passes[0][-2:].tolist() == guess
    # How far each reply follows the guess: a sampler that favoured its drafts would follow too far.
    followed = Counter(shared_length(each, guess) for each in completions(steps))
    chances = tiny.one_by_one(plain, steps[0].tokens.prompt, guess, 0.25).double().cumsum(0).exp().tolist()
    expected = [600 * (a - b) for a, b in zip([1, *chances], [*chances, 0], strict=True)]
    assert min(expected) > 5
    assert chisquare([followed[length] for length in range(3)], expected).pvalue > 0.001


def test_a_short_reply_joins_and_leaves_while_a_long_one_goes_on():
    model = tiny.model(drafting=False)

    async def both():
        long = asyncio.create_task(model.complete(Request(messages=TASK, sampling=Sampling(max_tokens=4000))))
        while not model.tokens_computed:
            await asyncio.sleep(0.001)
        await model.complete(Request(messages=[user("b")], sampling=Sampling(max_tokens=3)))
        return long.cancel()

    assert asyncio.run(both())


def test_a_cache_too_small_for_the_batch_computes_more_and_stays_within_its_bound():
    conversations = [[user(f"{letter} " * 300)] for letter in "abcdefgh"]
    small, large = tiny.model(cache_tokens=1600), tiny.model()
    for _ in range(2):
        replies = [completions(tiny.ask(each, conversations, max_tokens=4)) for each in (small, large)]
        assert replies[0] == replies[1]
    assert small.tokens_computed > 1.5 * large.tokens_computed
    assert len(small._scheduler._decoder._cache.trie) <= 1600 + 1024  # one pass may go beyond


def test_rollouts_behind_a_prompt_that_fills_the_cache_still_run_together():
    model = tiny.model(cache_tokens=1600, drafting=False)
    passes = count_tokens(model)
    steps = tiny.ask(model, [[user("q r s " * 250)]] * 8, temperature=1.0, max_tokens=20)
    assert len(steps[0].tokens.prompt) > 1200
    assert len(passes) < sum(map(len, completions(steps))) / 3


def test_a_request_that_breaks_its_pass_fails_alone():
    model = tiny.model()
    [poison] = model.tokenizer.encode("~", add_special_tokens=False)

    def refuse(_, ids):
        if poison in ids[0]:
            raise MemoryError

    async def together():
        texts = ["a", "b", "c", "~", "d", "e"]
        asked = (Request(messages=[user(text)], sampling=Sampling(max_tokens=2)) for text in texts)
        with model.updating():  # so that all of them wait for the first pass
            calls = [asyncio.create_task(model.complete(each)) for each in asked]
            await asyncio.sleep(0)
        return await asyncio.gather(*calls, return_exceptions=True)

    model.network.get_input_embeddings().register_forward_pre_hook(refuse)
    failed = [isinstance(each, InfraError) for each in asyncio.run(together())]
    assert failed == [False, False, False, True, False, False]


@pytest.mark.heavy
def test_the_cache_grows_for_conversations_that_go_on(monkeypatch):
    monkeypatch.setattr("tracegym.engine.sampler.capacity.CPU_CACHE_BYTES", 1)
    growing, fixed, large = tiny.model(), tiny.model(cache_tokens=4096), tiny.model(cache_tokens=100_000)
    for turns in range(1, 11):
        conversations = [[user(f"{letter} " * 100)] * turns for letter in "abcdefgh"]
        for each in (growing, fixed, large):
            tiny.ask(each, conversations, max_tokens=1)
    assert growing.tokens_computed < 2 * large.tokens_computed < 0.8 * fixed.tokens_computed


def assert_as_alone(steps, plain):
    for step in steps:
        expected = tiny.one_by_one(plain, step.tokens.prompt, step.tokens.completion).tolist()
        assert step.tokens.logprobs == pytest.approx(expected, abs=2e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("device", tiny.DEVICES)
def test_a_hybrids_rollouts_and_later_turns_start_from_a_kept_recurrent_state(device):
    model, (plain, _) = tiny.model("qwen3_5", device), tiny.network("qwen3_5", device)
    conversations, computed = [[user("x y z " * 100)]] * 20, []
    for turn in range(4):
        before, steps = model.tokens_computed, tiny.ask(model, conversations, temperature=1.0, max_tokens=5)
        assert_as_alone(steps, plain)
        computed.append(model.tokens_computed - before)
        # Its template drops the reasoning of earlier turns, so each prompt leaves the last one early.
        conversations = [[*step.messages, step.output, user(f"{turn}")] for step in steps]
    length = len(steps[0].tokens.prompt)
    assert computed[0] < length + 20 * 5
    assert max(computed[1:]) < 20 * length / 4


@pytest.mark.parametrize("seed", range(3))
def test_a_hybrid_with_little_room_and_requests_at_any_time_samples_rightly(seed, monkeypatch):
    monkeypatch.setattr("tracegym.engine.sampler.capacity.MAX_STATES", 4 + seed)
    monkeypatch.setitem(tree_decoder.MAX_TOKENS, "cpu", 50)
    model, source = tiny.model("qwen3_5", cache_tokens=300), random.Random(seed)

    async def episode(number):
        messages, steps = [user("a b " * source.choice([5, 30]) + "c" * source.randrange(3))], []
        for _ in range(2):
            await asyncio.sleep(source.random() / 20)
            sampling = Sampling(temperature=number % 2, max_tokens=source.randrange(1, 6))
            steps.append(
                await model.complete(Request(messages=messages, sampling=sampling, random_stream=number))
            )
            messages = [*messages, steps[-1].output, user("d")]
        return steps

    async def together():
        return await asyncio.gather(*map(episode, range(8)))

    assert_as_alone([step for steps in asyncio.run(together()) for step in steps], tiny.network("qwen3_5")[0])


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_a_draw_at_either_end_never_takes_a_token_that_has_no_chance(device):
    logits = torch.full((2, 1000), -torch.inf, device=device)
    logits[0, [300, 700]], logits[1, [5, 999]] = 0.0, 0.0
    draws = [
        Draw(row, SamplingRule(1.0), None, point) for row in (0, 1) for point in (0.0, 0.49, 0.51, 1 - 1e-16)
    ]
    assert [token for token, *_ in choose(logits, draws)] == [300, 300, 700, 700, 5, 5, 999, 999]
    with pytest.raises(FloatingPointError, match="not finite"):
        choose(logits * torch.nan, draws)


def test_a_pass_takes_only_the_cores_that_other_processes_leave(monkeypatch):
    now, seconds = [0.0], [0.0]
    monkeypatch.setattr(resources, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(resources, "_seconds_to_be_had", lambda: seconds[0])
    usual, shared, taken = torch.get_num_threads(), resources.Cores(in_use=True), []
    torch.set_num_threads(3)
    for free, shared.adapting in [(3, True), (1.3, True), (0.2, True), (2, True), (16, True), (1, False)]:
        now[0], seconds[0] = now[0] + 2, seconds[0] + 2 * free
        with shared.shared():
            taken.append(torch.get_num_threads())
    taken.append(torch.get_num_threads())
    torch.set_num_threads(usual)
    assert taken == [3, 1, 1, 2, 3, 3, 3]
