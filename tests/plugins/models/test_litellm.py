"""The litellm backend, through real litellm, against a loopback server."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from email.utils import formatdate

import pytest

from tests.scripted import call, say
from tests.teacher import MALFORMED, Raw, refusal, teacher_server
from tracegym import InfraError, InputError, LimitError, Message, Request, Sampling
from tracegym.core.specs import open_model
from tracegym.core.trajectory import Usage
from tracegym.core.wire import read_request
from tracegym.plugins.models.throttle import retry_after

HELLO = Request(messages=[Message(role="user", content="Hello")])
TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "Look.", "parameters": {"type": "object", "properties": {}}},
}


def ask(request=HELLO, name="openai/teacher"):
    return asyncio.run(open_model(f"litellm:{name}").complete(request))


def test_the_whole_request_arrives_and_the_whole_reply_comes_back(serve):
    reply = call("look", where="東京").model_copy(update={"reasoning": "Hm."})
    server = serve(lambda _: reply)
    request = Request(
        messages=[*HELLO.messages, call("look"), Message(role="tool", content="", tool_call_id="call_1")],
        tools=[TOOL],
        tool_choice={"type": "function", "function": {"name": "look"}},
        response_format={"type": "json_object"},
        sampling=Sampling(
            temperature=0, top_p=0.5, top_k=3, max_tokens=9, stop=["x"], seed=0, presence_penalty=0.1
        ),
    )
    step = ask(request)
    assert [read_request(body) for body in server.bodies] == [request]
    assert (step.output, step.finish_reason, step.model) == (reply, "tool_calls", "litellm:openai/teacher")
    assert step.usage == Usage(prompt_tokens=7, completion_tokens=3)


def test_no_setting_is_invented(serve):
    server = serve(lambda _: say(""))
    assert ask().output == say("")
    assert set(server.bodies[0]) <= {"model", "messages", "stream"}


@pytest.mark.parametrize("failure", [None, 408, 429, 500, 503])
def test_an_outage_is_retried_twice_and_is_then_an_infra_error(serve, failure):
    server = serve(lambda _: failure)
    with pytest.raises(InfraError, match="litellm:openai/teacher"):
        ask()
    assert len(server.bodies) == 3


def test_a_short_outage_is_ridden_out(serve):
    replies = iter([429, None, say("back")])
    serve(lambda _: next(replies))
    assert ask().output.content == "back"


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422])
def test_a_refusal_is_an_input_error_at_once(serve, status):
    server = serve(lambda _: status)
    with pytest.raises(InputError, match=f"scripted {status}"):
        ask()
    assert len(server.bodies) == 1


def test_context_overflow_is_a_limit_error(serve):
    class Overflow(int):
        """A status that the server's error message spells as OpenAI's words."""

        def __format__(self, _):
            return "This model's maximum context length is 8192 tokens."

    server = serve(lambda _: Overflow(400))
    with pytest.raises(LimitError, match="8192"):
        ask()
    assert len(server.bodies) == 1


def test_an_unsupported_setting_is_refused_not_dropped(serve):
    server = serve(lambda _: say("hi"))
    with pytest.raises(InputError, match="presence_penalty"):
        ask(HELLO.model_copy(update={"sampling": Sampling(presence_penalty=1)}), "openai/o3")
    assert server.bodies == []


@pytest.mark.parametrize("name", ["", "nobody/model"])
def test_an_unknown_provider_is_refused_at_construction(name):
    with pytest.raises(InputError, match="PROVIDER/MODEL"):
        open_model(f"litellm:{name}")


def test_a_missing_key_is_named_at_construction(serve, monkeypatch):
    serve(lambda _: say("hi"))
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(InputError, match="Set OPENAI_API_KEY"):
        open_model("litellm:openai/teacher")


def test_a_silent_server_can_be_cancelled(serve):
    asked, release = threading.Event(), threading.Event()

    def script(request):
        if request == HELLO:
            asked.set()
            release.wait()
            return None
        return say("still here")

    async def main():
        task = asyncio.create_task(open_model("litellm:openai/teacher").complete(HELLO))
        await asyncio.to_thread(asked.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    server = serve(script)
    asyncio.run(main())
    release.set()
    assert ask(Request(messages=[Message(role="user", content="Again")])).output.content == "still here"
    assert len(server.bodies) == 2


@pytest.fixture
def patient(serve, monkeypatch):
    monkeypatch.setattr("tracegym.plugins.models.litellm.RETRY_DELAYS", (0.01, 0.01))
    monkeypatch.setattr("tracegym.plugins.models.litellm._PATIENCE", 10_000)
    monkeypatch.setattr("tracegym.plugins.models.throttle._FIRST_PAUSE", 0.02)
    return lambda script: serve(script, teacher_server)


def ask_together(count):
    model = open_model("litellm:openai/teacher")

    async def main():
        return await asyncio.gather(*(model.complete(HELLO) for _ in range(count)))

    return asyncio.run(main())


def test_a_rate_limit_is_waited_out_with_longer_and_longer_pauses(patient):
    replies = iter([*[refusal(429)] * 5, say("back")])
    server = patient(lambda _: next(replies))
    assert ask().output.content == "back"
    assert server.times[-1] - server.times[-2] >= 0.02 * 2**4


@pytest.mark.heavy
@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_holds_back_a_caller_that_was_not_refused(patient, status):
    replies = iter([refusal(status, {"Retry-After": "1.5"}), say("one"), say("two")])
    server = patient(lambda _: next(replies))
    teacher, judge = (open_model("litellm:openai/teacher") for _ in range(2))

    async def main():
        first = asyncio.create_task(teacher.complete(HELLO))
        while not teacher._throttle._until:
            await asyncio.sleep(0.01)
        await asyncio.gather(first, judge.complete(HELLO))

    asyncio.run(main())
    assert min(server.times[1:]) - server.times[0] >= 1.5


def test_many_callers_slow_down_to_what_the_server_allows(patient):
    places = threading.Semaphore(2)

    def script(_):
        if not places.acquire(blocking=False):
            return refusal(429)
        time.sleep(0.05)
        places.release()
        return say("ok")

    server = patient(script)
    assert [step.output.content for step in ask_together(24)] == ["ok"] * 24
    assert len(server.bodies) <= 3 * 24  # coming back all together each time takes 24 + 22 + ... = 156


def test_a_very_long_retry_after_is_an_infra_error_and_the_server_is_left_alone(patient):
    server = patient(lambda _: refusal(429, {"Retry-After": "86400"}))
    with pytest.raises(InfraError, match=r"asks for a wait of 86\d+ s"):
        ask()
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "6500"}, 6.5),
        ({"retry-after": "-3"}, 0),
        ({"retry-after": formatdate(0, usegmt=True)}, 0),
        *(({"retry-after": text}, None) for text in ("", "soon", "nan", "inf")),
    ],
)
def test_retry_after_in_each_form(headers, seconds):
    assert retry_after(headers) == seconds


def test_retry_after_as_a_date():
    assert 3000 < retry_after({"retry-after": formatdate(time.time() + 3600, usegmt=True)}) <= 3600


def test_an_account_without_credit_stops_the_run_at_once(patient):
    server = patient(lambda _: refusal(429, message="Over quota.", code="insufficient_quota"))
    with pytest.raises(InputError, match="no credit left"):
        ask()
    assert len(server.bodies) == 1


def test_a_content_filter_ends_only_its_own_episode(patient):
    server = patient(
        lambda _: refusal(400, message="content_policy_violation", code="content_policy_violation")
    )
    with pytest.raises(InfraError, match="content filter"):
        ask()
    assert len(server.bodies) == 1


@pytest.mark.parametrize("text", MALFORMED)
def test_a_malformed_reply_is_asked_for_again_and_is_then_an_infra_error(patient, text):
    server = patient(lambda _: Raw(200, text))
    with pytest.raises(InfraError, match="litellm:openai/teacher"):
        ask()
    assert len(server.bodies) == 3


@pytest.mark.heavy
def test_a_call_that_times_out_is_made_again(patient, monkeypatch):
    release = threading.Event()
    server = patient(lambda _: say("back") if len(server.bodies) > 1 else release.wait() and None)
    model = open_model("litellm:openai/teacher")
    monkeypatch.setattr("litellm.request_timeout", 3)  # as REQUEST_TIMEOUT=3 sets it
    assert asyncio.run(model.complete(HELLO)).output.content == "back"
    release.set()


def test_prices_are_litellms_and_an_unlisted_model_has_none(serve):
    serve(lambda _: say("hi"))
    usage, model = Usage(prompt_tokens=1000, completion_tokens=10), open_model("litellm:openai/gpt-4o")
    listed = sys.modules["litellm"].model_cost["gpt-4o"]
    assert model.cost(usage) == pytest.approx(
        1000 * listed["input_cost_per_token"] + 10 * listed["output_cost_per_token"]
    )
    assert open_model("litellm:openai/teacher").cost(usage) is None


PROGRAM = """
import asyncio, sys
import tracegym
from tracegym.core.specs import open_model

def loopback_only(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print("looked up", arguments[0])
        raise OSError("blocked")

sys.addaudithook(loopback_only)
model = open_model("litellm:openai/teacher")
request = tracegym.Request(messages=[tracegym.Message(role="user", content="Hello")])
try:
    asyncio.run(model.complete(request))
except tracegym.InputError:
    print(asyncio.run(model.complete(request)).output.content)
"""


@pytest.mark.heavy
def test_a_fresh_process_downloads_nothing_and_prints_nothing(serve):
    replies = iter([401, say("hi")])
    serve(lambda _: next(replies))
    env = {k: v for k, v in os.environ.items() if "LITELLM" not in k and not k.upper().endswith("_PROXY")}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "hi\n", "")


def test_a_key_that_the_provider_quotes_is_not_in_the_error(serve, monkeypatch):
    serve(lambda _: 500)
    monkeypatch.setenv("OPENAI_API_KEY", "scripted 500")  # the very words of the server's error
    with pytest.raises(InfraError, match=r"\[key\]") as caught:
        ask()
    assert "scripted 500" not in str(caught.value)
