"""Carries a framework's calls to a Model and to Tools, in process."""

import asyncio
import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import httpx2
import openai

from tracegym.core.errors import InputError, TracegymError, describe
from tracegym.core.protocols import Model, Tool, as_model
from tracegym.core.system.threads import wait
from tracegym.core.wire import accept_request, write_response, write_stream


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """OpenAI chat completions over a Model, with no socket. It belongs to no thread and no loop.

    A failure is raised, not sent as an HTTP error: the OpenAI client lets it through with its type,
    so no framework takes it for a reason to retry, to wait or to trim the history.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        #: Frameworks change the request for names that start with `o1`, `claude-` and the like.
        self.name = f"tracegym/{as_model(model).name}"

    def client(self) -> httpx2.Client:
        return httpx2.Client(transport=self, trust_env=False, timeout=None)

    def async_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=self, trust_env=False, timeout=None)

    @property
    def options(self) -> dict[str, Any]:
        """What an OpenAI client would otherwise take from the environment or from its own defaults."""
        # No `.invalid` name ever resolves, so a copy of a client that lost its transport reaches nobody.
        url = "http://tracegym.invalid/v1"
        return {"base_url": url, "api_key": "unused", "max_retries": 0, "timeout": None}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return wait(self.handle_async_request(request))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if not request.url.path.endswith("/chat/completions"):
            raise InputError(f"A tracegym model does not serve {request.url.path}. Use chat completions.")
        body = json.loads(request.content)
        try:
            step = await self.model.complete(accept_request(body))
        except (openai.OpenAIError, httpx2.HTTPError) as error:
            # From a client inside the model. The framework's client would take them for its own.
            raise TracegymError(f"The model failed: {describe(error)}") from error
        if body.get("stream"):
            kind, text = "text/event-stream", "".join(write_stream(step, body))
        else:
            kind, text = "application/json", json.dumps(write_response(step, body))
        return httpx2.Response(200, headers={"content-type": kind}, content=text.encode())


def one_at_a_time(tools: Sequence[Tool]) -> list[Tool]:
    """The same tools, run in the order they are called, from any thread or loop.

    Frameworks start a turn's calls all at once, and the tools share one episode's state.
    """
    lock = threading.Lock()
    last: Future[None] = Future()
    last.set_result(None)

    async def call(tool: Tool, arguments: object) -> str:
        nonlocal last
        if not isinstance(arguments, Mapping):
            return "Error: the arguments are not a JSON object."
        mine: Future[None] = Future()
        mine.set_running_or_notify_cancel()  # so that cancelling the next call does not cancel this one
        with lock:
            previous, last = last, mine
        try:
            if not previous.done():
                await asyncio.wrap_future(previous)
            return await tool.call(arguments)
        finally:
            previous.add_done_callback(lambda _: mine.set_result(None))

    return [replace(tool, call=partial(call, tool)) for tool in tools]
