"""The gateway over the real sampler, and over another server."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tracegym
from tests import tiny
from tests.app.gateway import apis
from tests.app.gateway.clients import LOOK, echo, refusal, result, until, user
from tests.app.gateway.test_api import HELLO, streamed
from tests.scripted import openai_server
from tracegym.adapters.http import routes
from tracegym.core.specs import open_model
from tracegym.engine.sampler.model import HFModel

SIDE = {"type": "object", "properties": {"side": {"enum": ["heads", "tails"]}}, "required": ["side"]}
GUESS = {
    "type": "function",
    "function": {"name": "guess", "parameters": SIDE | {"additionalProperties": False}},
}


def test_a_seeded_call_is_the_same_streamed_and_not(start):
    served = start(tiny.model("qwen2"))
    asked = {"tools": [GUESS], "tool_choice": "required", "seed": 3, "temperature": 1, "max_tokens": 200}
    replies = served.openai.chat.completions.create(**HELLO | asked), streamed(served, **asked)
    one, other = (
        [
            (call.function.name, json.loads(call.function.arguments))
            for call in each.choices[0].message.tool_calls
        ]
        for each in replies
    )
    assert one == other
    assert one[0][1]["side"] in ("heads", "tails")
    first, second = (run.steps[0].tokens for run in served.runs())
    assert (first.prompt, first.completion) == (second.prompt, second.completion)


@pytest.mark.parametrize("api", apis.THREE)
def test_the_samplers_tokens_arrive_long_before_its_reply_ends(start, api):
    model, replies = endless()
    served = start(model)
    talk = api(served.gateway.root_url, True, on_text=sys.exit)
    talk.most = 20_000
    with pytest.raises(SystemExit):
        talk.ask("Hi")
    assert (len(replies[0].completion) < talk.most, served.runs()) == (True, [])


def test_arguments_split_into_tokens_at_every_position_parse_alike(start):
    model, text = tiny.model("qwen2"), '<tool_call>\n{"name": "look", "arguments": {"id":42}}\n</tool_call>'
    begin = text.index('{"id"')

    class Splitting:
        name = "splitting"

        async def complete(self, request):
            at, prompt = request.sampling.seed, model.chat.prompt(request.messages, request.tools)
            parts = (
                model.tokenizer.encode(part, add_special_tokens=False) for part in (text[:at], text[at:])
            )
            ids = [id for part in parts for id in part]
            return tracegym.Step.answering(request, model.chat.parse(prompt, ids, request.tools))

    served = start(Splitting())
    for at in range(begin, begin + len('{"id":42}') + 1):
        [call] = streamed(served, tools=[LOOK], seed=at).choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"id": 42}


def endless():
    """A model that never ends its turn, and the replies that its sampler was given."""
    model, replies = HFModel(*tiny.network(max_position_embeddings=1 << 20), name="hf:tiny"), []
    model.chat.stop_ids = frozenset()
    submit = model._scheduler.submit
    model._scheduler.submit = lambda reply: (replies.append(reply), submit(reply))
    return model, replies


def test_a_client_that_hangs_up_frees_its_place_in_the_batch(start, monkeypatch, caplog):
    model, replies = endless()
    served = start(model)
    for stream, heartbeat in ((False, 600), (True, 600), (True, 0.001)):
        monkeypatch.setattr(routes, "HEARTBEAT", heartbeat)
        body = json.dumps({"messages": [user("Hi")], "max_tokens": 1_000_000, "stream": stream})
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        with socket.create_connection(("127.0.0.1", served.base_url.port)) as line:
            line.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            until(lambda: replies and replies[-1].active and replies[-1].completion)
        until(lambda: not model._scheduler._queue.active())
    with model._scheduler.held():  # the pass that was under way has ended
        lengths = [len(each.completion) for each in replies]
    served.chat(user("Next"), max_tokens=20)
    assert [len(each.completion) for each in replies] == [*lengths, 20]
    assert [run.task.prompt for run in served.runs()] == ["Next"]
    assert caplog.text == ""


def test_stopping_ends_the_calls_that_are_being_sampled(start):
    model, replies = endless()
    served = start(model)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(served.send_chat, user("Hi"), max_tokens=1_000_000)
        until(lambda: replies)
        served.gateway.close()
        assert (refusal(waiting.result()), replies[0].active) == ((503, "stopping"), False)


def test_a_hosted_model_that_would_call_the_gateway_itself_is_refused(start, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    with openai_server(echo) as upstream:
        monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
        served = start(open_model("litellm:openai/teacher"))
        assert served.chat(user("Hi"))[0]["content"] == "re: Hi"
    monkeypatch.setenv("OPENAI_BASE_URL", served.gateway.url)
    assert "OPENAI_BASE_URL is this gateway's own address" in served.send_chat(user("Hi")).text
    served.gateway.close()
    with pytest.raises(tracegym.InputError, match="own address"):
        tracegym.serve("litellm:gpt-4o-mini", store=served.store, port=served.base_url.port)


@pytest.mark.parametrize("api", apis.THREE)
def test_a_hosted_model_streams_calls_tools_and_turns_requests_down_in_each_api(start, monkeypatch, api):
    with openai_server(
        lambda request: 400 if request.messages[-1].content == "No" else echo(request)
    ) as upstream:
        monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
        monkeypatch.setenv("OPENAI_API_KEY", "made-up")
        served = start(open_model("litellm:openai/teacher"))
        talk = api(served.gateway.root_url, True)
        assert talk.answer(talk.ask("Hi")[1], "found")[0] == "re: found"
        with pytest.raises(apis.STATUS_ERRORS, match="scripted 400") as caught:
            talk.ask("No")
    assert (caught.value.status_code, {body["stream"] for body in upstream.bodies}) == (400, {True})
    assert [len(run.steps) for run in served.runs()] == [2]


@pytest.mark.slow
def test_sft_trains_on_what_a_hosted_model_said_through_the_gateway(start, tmp_path, monkeypatch):
    with openai_server(echo) as upstream:
        monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
        monkeypatch.setenv("OPENAI_API_KEY", "made-up")
        served = start(open_model("litellm:openai/teacher"))
        for number in range(4):
            asking, _ = served.chat(user(f"Q{number}"), tools=[LOOK])
            served.chat(user(f"Q{number}"), asking, result(asking, "found"), tools=[LOOK])
    base, options = tiny.saved(tmp_path / "base"), {"store": served.store, "epochs": 1, "hold_out": False}
    kept = tracegym.data_report(base, **options).kept
    assert (kept.trajectories, kept.steps) == (4, 8)
    assert tracegym.train_sft(base, out=tmp_path / "out", **options).recipe[0].name == "sft"
