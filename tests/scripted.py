"""A scripted model, in process or behind a loopback OpenAI server."""

import json
from contextlib import contextmanager

from tests import loopback
from tracegym.core.message import Message, ToolCall
from tracegym.core.trajectory import Step, Usage
from tracegym.core.wire import read_request, write_message


def say(text):
    return Message(role="assistant", content=text)


def call(name, id="call_1", **arguments):
    return Message(role="assistant", tool_calls=[ToolCall(id=id, name=name, arguments=json.dumps(arguments))])


def in_turn(*replies):
    """A script that picks its reply by how many assistant turns the request holds."""
    return lambda request: replies[sum(message.role == "assistant" for message in request.messages)]


class ScriptedModel:
    """`script` takes a Request and returns the assistant's Message."""

    name = "scripted"

    def __init__(self, script):
        self.script = script
        self.requests = []

    async def complete(self, request):
        self.requests.append(request)
        usage = Usage(prompt_tokens=7, completion_tokens=3)
        return Step.answering(request, self.script(request), model=self.name, usage=usage)


@contextmanager
def openai_server(script):
    """Yields a server with `url` and `bodies`. The script may return a status code, or None to hang up."""

    class Handler(loopback.Handler):
        def do_POST(self):
            body = self.body()
            server.bodies.append(body)
            reply = script(read_request(body))
            if isinstance(reply, int):
                self.send(reply, "application/json", json.dumps({"error": {"message": f"scripted {reply}"}}))
            elif reply is not None:
                self.answer(body, write_message(reply), "tool_calls" if reply.tool_calls else "stop")

        def answer(self, body, message, finish):
            head = {"id": "chatcmpl-1", "created": 1, "model": body["model"]}
            usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
            if not body.get("stream"):
                choice = {"index": 0, "message": message, "finish_reason": finish}
                whole = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
                return self.send(200, "application/json", json.dumps(whole))
            calls = message.pop("tool_calls", [])
            deltas = [message, *({"tool_calls": [{"index": i, **each}]} for i, each in enumerate(calls))]
            chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
            chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
            chunks.append({"choices": [], "usage": usage})
            events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
            self.send(200, "text/event-stream", "".join(f"data: {each}\n\n" for each in [*events, "[DONE]"]))

    with loopback.serving(Handler, "/v1") as server:
        yield server
