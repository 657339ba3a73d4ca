"""The litellm backend, through real litellm, against a loopback server."""

import asyncio
import os
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from tests.scripted import call, openai_server, say
from tracegym import InfraError, InputError, LimitError, Message, Request, Sampling
from tracegym.core.specs import open_model
from tracegym.core.step import Usage
from tracegym.core.wire import read_request

HELLO = Request(messages=[Message(role="user", content="Hello")])
TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "Look.", "parameters": {"type": "object", "properties": {}}},
}


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr("tracegym.plugins.models.litellm.RETRY_DELAYS", (0, 0))
    with ExitStack() as stack:

        def start(script):
            server = stack.enter_context(openai_server(script))
            monkeypatch.setenv("OPENAI_API_KEY", "test")
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            monkeypatch.setenv("OPENAI_API_BASE", server.url)
            return server

        yield start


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


def test_a_fresh_process_downloads_nothing_and_prints_nothing(serve):
    replies = iter([401, say("hi")])
    serve(lambda _: next(replies))
    env = {k: v for k, v in os.environ.items() if "LITELLM" not in k and not k.upper().endswith("_PROXY")}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "hi\n", "")
