"""A loopback stand-in for Anthropic's Messages API, and each framework's own client for it."""

import json
from contextlib import contextmanager

from autogen_ext.models.anthropic import AnthropicChatCompletionClient
from langchain_anthropic import ChatAnthropic
from strands.models.anthropic import AnthropicModel

from tests import loopback
from tests.adapters.recording.agents import MODEL_INFO, AutoGen, LangChain, Strands

#: The last version of the API to take a temperature.
VERSION = {"anthropic-version": "2023-06-01"}
MODEL = "claude-sonnet-4-5"
#: Seven prompt tokens, as the OpenAI stand-in reports, of which this API counts the cached ones apart.
PROMPT = {"input_tokens": 4, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 1}


def blocks_of(reply):
    thinking = (
        [{"type": "thinking", "thinking": reply.reasoning, "signature": "c2ln"}] if reply.reasoning else []
    )
    text = [{"type": "text", "text": reply.content}] if reply.content else []
    calls = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
        for call in reply.tool_calls
    ]
    return [*thinking, *text, *calls]


def events_of(message):
    start = {**message, "content": [], "stop_reason": None, "usage": {**PROMPT, "output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty, field, delta, text = (
                {"input": {}},
                "partial_json",
                "input_json_delta",
                json.dumps(block["input"]),
            )
        else:
            empty, field, delta, text = (
                dict.fromkeys(block.keys() - {"type"}, ""),
                kind,
                f"{kind}_delta",
                block[kind],
            )
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        deltas = [{"type": delta, field: text[at : at + 5]} for at in range(0, len(text), 5)]
        if kind == "thinking":
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop, "usage": message["usage"]}
    yield {"type": "message_stop"}


@contextmanager
def anthropic_server(*replies, stop_reason=None):
    """Yields a server with `url` and `bodies`, which gives the replies in turn."""

    class Handler(loopback.Handler):
        def do_POST(self):
            body = self.body()
            reply = replies[len(server.bodies)]
            server.bodies.append(body)
            message = {
                "id": f"msg_{len(server.bodies)}",
                "type": "message",
                "role": "assistant",
                "model": body["model"],
                "content": blocks_of(reply),
                "stop_reason": stop_reason or ("tool_use" if reply.tool_calls else "end_turn"),
                "stop_sequence": None,
                "usage": {**PROMPT, "output_tokens": 3},
            }
            kind, text = "application/json", json.dumps(message)
            if body.get("stream"):
                kind = "text/event-stream"
                text = "".join(
                    f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events_of(message)
                )
            self.send(200, kind, text)

    with loopback.serving(Handler) as server:
        yield server


def client(url):
    return {"base_url": url, "api_key": "k3y", "max_retries": 0, "default_headers": VERSION}


class LangChainOnAnthropic(LangChain):
    def model(self, url, stream=False, **settings):
        return ChatAnthropic(
            model=MODEL, temperature=0.5, max_tokens=64, streaming=stream, **client(url), **settings
        )


class AutoGenOnAnthropic(AutoGen):
    def model(self, url):
        settings = {"temperature": 0.5, "max_tokens": 64, "model_info": MODEL_INFO}
        model = AnthropicChatCompletionClient(model=MODEL, **client(url), **settings)
        create = model._client.messages.create

        def with_temperature(temperature, **request):
            """AutoGen 0.7 always passes one, and the installed SDK no longer has that argument."""
            return create(extra_body={"temperature": temperature}, **request)

        model._client.messages.create = with_temperature
        return model


class StrandsOnAnthropic(Strands):
    def model(self, url, **params):
        return AnthropicModel(
            client_args=client(url), model_id=MODEL, max_tokens=64, params={"temperature": 0.5, **params}
        )


ANTHROPIC = {each.name: each for each in (LangChainOnAnthropic(), AutoGenOnAnthropic(), StrandsOnAnthropic())}
