"""`collect` from a teacher, through real litellm, against a loopback server."""

import asyncio
import threading
import warnings
from itertools import count, cycle
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import tracegym
from tests.scripted import ScriptedModel, call, in_turn, say
from tests.teacher import MALFORMED, Raw, completion, refusal, teacher_server
from tracegym import InputError, Task, TracegymWarning
from tracegym.app.cli import main
from tracegym.app.cli.results import print_evaluation
from tracegym.core.episode import Episode, Sink
from tracegym.core.errors import InfraError, LimitError
from tracegym.core.protocols import as_model
from tracegym.core.registry import registry
from tracegym.core.specs import open_model
from tracegym.core.trajectory import Step, Usage
from tracegym.rollouts.session import Limits, Session

TEACHER = "litellm:openai/teacher"
#: The server counts 1,000 tokens, or $1, for each call. The worst case of one in Boxes is $1.50 to $2.
PRICES = {"input_price": 1000, "output_price": 1000}


class Boxes(tracegym.Benchmark):
    def tasks(self, split, seed):
        return (Task(id=f"{seed}/{n}", prompt=f"What is in box {n}?") for n in count())

    def open(self, task):
        def look(lid: str = "") -> str:
            """Look in the box."""
            return f"item-{task.prompt[-2]}, sent by ada@corp.example.org"

        return tracegym.Environment(tools=[look])

    def verify(self, task, environment, answer):
        return answer == f"item-{task.prompt[-2]}"


def solve(request):
    last = request.messages[-1]
    return say(last.content.split(",")[0]) if last.role == "tool" else call("look")


@pytest.fixture(autouse=True)
def serve(serve, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda script: serve(script, teacher_server)


def collect(model=TEACHER, store="s.db", **options):
    return tracegym.collect(Boxes, model, store=store, **options)


def stored(store="s.db"):
    return list(tracegym.open_traces(store).trajectories())


def test_every_task_is_solved_through_rate_limits_hang_ups_and_malformed_replies(serve):
    faults = cycle(
        [refusal(429, {"Retry-After": "0.05"}), None, refusal(500), *(Raw(200, it) for it in MALFORMED)]
    )
    seen = set()

    def script(request):
        if (asked := request.model_dump_json()) in seen:
            return solve(request)
        seen.add(asked)
        return next(faults)

    server = serve(script)
    result = collect(tasks=7, keep_solved=True, **PRICES)
    assert (result.solved, result.infra_errors, result.cost, len(server.bodies)) == (7, 0, 14, 28)
    assert [len(each.steps) for each in stored()] == [2] * 7
    assert (result.turns_to_solve.median, result.tokens_to_solve.median) == (2, 2000)


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize(
    ("seconds", "together", "cause"), [(1, 1, InfraError), (19, 1, LimitError), (1, 4, LimitError)]
)
def test_running_out_of_time_in_a_providers_queue_is_no_failure(monkeypatch, kept, seconds, together, cause):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("tracegym.rollouts.session.time", clock)

    class Queued(ScriptedModel):
        """Each call lasts 20 s, of which the reply itself takes `seconds`."""

        async def complete(self, request):
            end = clock.now + 20
            await asyncio.sleep(0)
            clock.now = end
            return Step.answering(request, say("Hm."), seconds=seconds)

    async def four_calls():
        request = tracegym.Request(messages=[say("Well?")])
        for _ in range(4 // together):
            await asyncio.gather(
                *(session.complete(request, model if kept else None) for _ in range(together))
            )

    model, task = Queued(None), Task(id="t", prompt="Go.")
    session = Session(model, Episode(Sink(None), task), task, Limits(timeout=100), None, 0)
    asyncio.run(four_calls())
    session.time_out()
    assert type(session.stopped.result()) is cause


def test_a_cap_that_is_far_off_lets_episodes_run_at_once(serve):
    together = threading.Barrier(4, timeout=120)

    def script(request):
        if request.messages[-1].role == "tool":
            together.wait()
        return solve(request)

    serve(script)
    assert collect(tasks=4, max_cost=1000, **PRICES).solved == 4


def test_the_cap_counts_across_sittings_and_fails_no_episode(serve):
    server = serve(solve)
    first = collect(tasks=6, max_cost=6, **PRICES)
    assert (first.cost, first.tasks, first.rate, first.infra_errors, first.unfinished) == (5, 2, 1, 0, 4)
    assert [(each.status, each.solved) for each in stored()] == [("done", True)] * 2 + [
        ("interrupted", False)
    ]
    assert (collect(tasks=6, max_cost=6, **PRICES), len(server.bodies)) == (first, 5)
    last = collect(tasks=6, max_cost=100, **PRICES)
    assert (last.cost, last.solved, last.unfinished, len(server.bodies)) == (13, 6, 0, 13)
    assert sorted(each.task.id for each in stored() if each.solved) == [f"0/{n}" for n in range(6)]


def test_calls_that_turn_dear_do_not_pass_the_cap():
    class Dearer(ScriptedModel):
        async def complete(self, request):
            step = await super().complete(request)
            return step.model_copy(update={"usage": Usage(prompt_tokens=1000 if self.requests[1:] else 1)})

    result = collect(Dearer(solve), tasks=40, concurrency=4, max_cost=6, **PRICES)
    assert 4 < result.cost <= 6
    assert result.rate == 1


def test_the_command_says_what_was_spent_and_how_to_go_on(serve):
    serve(lambda _: say("No idea."))
    line = f"collect --benchmark minictf:basic --model {TEACHER} --tasks 3 --keep-solved --max-cost 3"
    done = CliRunner().invoke(main, f"{line} --input-price 1000 --output-price 1000")
    assert done.exit_code == 0
    assert "Cost: $2.00.\nThe spending cap was reached. 1 episodes are left" in done.stdout


def test_a_cap_needs_a_price_and_litellms_will_do(serve):
    server = serve(solve)
    with pytest.raises(InputError, match="needs the price of litellm:openai/teacher"):
        collect(tasks=1, max_cost=1)
    assert (server.bodies, list(Path().iterdir())) == ([], [])
    assert collect(tasks=1).cost is None
    assert 0 < collect("litellm:openai/gpt-4o", tasks=1, max_cost=1).cost < 0.1


def test_a_kept_role_is_charged_too(serve):
    async def agent(ctx):
        await ctx.model("plain", role="judge").complete(tracegym.Request(messages=[say("Well?")]))
        return (await ctx.model("plain").complete(tracegym.Request(messages=[say("So?")]))).output.content

    serve(lambda _: say("item-0"))
    options = {"tasks": 1, "agent": agent, "max_cost": 9, **PRICES}
    assert 1 < collect(keep="judge=litellm:openai/gpt-4o", **options).cost < 1.1
    with pytest.raises(InputError, match="needs the price of litellm:openai/other"):
        collect(keep="judge=litellm:openai/other", **options)


def test_a_reviewer_revises_the_prompt_is_charged_and_is_named_in_the_result(serve, capsys):
    server = serve(lambda request: solve(request) if request.tools else say("```\nLook twice.\n```"))
    result = tracegym.evaluate(Boxes, TEACHER, tasks=1, reviewer=TEACHER, out="e.json", **PRICES)
    assert (result.solved, result.cost, server.bodies[-1]["messages"][0]["content"]) == (1, 3, "Look twice.")
    print_evaluation(result, as_json=False)
    assert f"The model had help: {TEACHER}" in capsys.readouterr().out
    with pytest.warns(TracegymWarning, match="had help"):
        tracegym.compare(result, "e.json")


def test_a_local_model_needs_no_price_for_its_reviewer_to_be_capped(serve, monkeypatch):
    local = ScriptedModel(solve)
    local.in_process = True
    monkeypatch.setattr(
        "tracegym.pipeline.episodes.open_model",
        lambda spec, *_: as_model(local) if spec == "model" else open_model(spec),
    )
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    serve(lambda _: say("```\nLook twice.\n```"))
    result = tracegym.evaluate(Boxes, "model", tasks=3, reviewer="litellm:openai/gpt-4o", max_cost=0.014)
    assert (result.solved, result.unfinished) == (1, 2)
    assert 0 < result.cost <= 0.014
    with pytest.raises(InputError, match="needs the price of hf:model"):
        tracegym.evaluate(Boxes, "model", tasks=3, max_cost=1)


def test_a_models_own_price_in_whole_dollars_counts_across_sittings():
    model = ScriptedModel(solve)
    model.fingerprint, model.cost = "weights", lambda usage: 1
    with warnings.catch_warnings(action="ignore"):  # it counts no tokens
        assert [collect(model, tasks=6, max_cost=4).cost for _ in range(2)] == [4, 4]
    assert len(model.requests) == 4


@pytest.mark.parametrize("store", ["s.db", "s.jsonl"])
def test_the_cap_holds_across_sittings_that_stored_nothing(serve, store):
    server = serve(lambda _: say("No idea."))
    for _ in range(2):
        collect(store=store, tasks=6, max_cost=3, keep_solved=True, **PRICES)
    assert len(server.bodies) == 2


def test_a_result_that_the_cap_cut_short_is_not_compared(serve):
    serve(solve)
    whole, cut = (tracegym.evaluate(Boxes, TEACHER, tasks=2, max_cost=cap, **PRICES) for cap in (9, 3))
    with pytest.raises(InputError, match="B stopped at its spending cap"):
        tracegym.compare(whole, cut)


def test_a_reply_without_token_counts_is_not_free(serve):
    serve(lambda _: Raw(200, completion({"role": "assistant", "content": "Hm."}, usage=None)))
    with pytest.warns(TracegymWarning, match="did not count its tokens"):
        assert 0.05 < collect(tasks=1, max_cost=9, **PRICES).cost < 1


def test_the_same_name_at_another_address_shares_no_episode(serve):
    servers = [(serve(solve), collect(tasks=1, resume=True))[0] for _ in range(2)]
    assert [len(each.bodies) for each in servers] == [2, 2]


@pytest.mark.parametrize("store", ["s.db", "s.jsonl"])
def test_only_verified_solves_are_kept_and_each_way_once(store):
    ids = count()

    def script(request):
        if "box 1" in request.task.prompt:
            return say("I solved it.")
        return solve(request) if request.messages[-1].role == "tool" else call("look", id=str(next(ids)))

    first = collect(ScriptedModel(script), store, tasks=3, attempts=2, keep_solved=True)
    assert (first.tasks, first.solved, first.stored, first.duplicates) == (3, 2, 2, 2)
    renamed = collect(ScriptedModel(script), store, tasks=3, seed=1, keep_solved=True)
    assert (renamed.stored, renamed.duplicates) == (0, 2)
    other_way = ScriptedModel(in_turn(call("look", lid="top"), say("item-0")))
    assert collect(other_way, store, tasks=1, keep_solved=True).stored == 1
    assert [(each.solved, len(each.steps), len(each.tool_results)) for each in stored(store)] == [
        (True, 2, 1)
    ] * 3


def test_failures_and_duplicates_that_were_not_kept_are_not_paid_for_twice(serve):
    server = serve(lambda request: say("no") if "box 1" in request.messages[1].content else solve(request))
    results = [collect(tasks=2, attempts=2, keep_solved=True, resume=True) for _ in range(2)]
    assert (results[0], len(server.bodies), len(stored())) == (results[1], 6, 1)


@pytest.mark.parametrize("keep_solved", [False, True])
def test_redaction_leaves_no_secret_in_any_file_or_plugin(serve, monkeypatch, keep_solved):
    monkeypatch.setenv("TRACEGYM_REDACTION_KEY", "a key for this test only")
    heard = []
    monkeypatch.setattr(registry(), "emit", lambda event, **arguments: heard.append(repr(arguments)))
    serve(solve)
    for _ in range(2):
        assert collect(tasks=2, redact_pattern=r"item-\d", keep_solved=keep_solved).solved == 2
    assert [each.answer[:8] for each in stored()] == ["[CUSTOM_"] * (2 if keep_solved else 4)
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"item-0" not in written
    assert b"ada@corp" not in written
    assert "[CUSTOM_" in "".join(heard) and "item-0" not in "".join(heard)
    with pytest.raises(InputError, match="pattern"):
        collect(store="new.db", redact_pattern="(")
    assert not Path("new.db").exists()
