"""OpenAI's routes and errors, over any way of answering a call."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Response
from fastapi import Request as HTTPRequest
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from tracegym.adapters.http.gate import Refusal, json_response
from tracegym.core.errors import InputError, LimitError, TracegymError, warn
from tracegym.core.trajectory import Request, Step
from tracegym.core.wire import accept_request, server_event, write_error, write_response, write_stream

EPISODE_HEADER = "X-Tracegym-Episode"
ROLE_HEADER = "X-Tracegym-Role"
BASES = ("/v1", "/episodes/{episode:path}/v1")
#: The longest that a stream is silent, in seconds. httpx gives up after 5 by default.
HEARTBEAT = 3.0
_LONGEST_NAME = 256
#: No backend is told these, but a reply has the same form without them, and an app must not have to change.
_HINTS = {"reasoning_effort", "verbosity", "prediction"}


@dataclass(frozen=True)
class Call:
    request: Request
    #: The episode that its header or URL names.
    episode: str | None = None
    #: Its `user` field and its connection, which tell apart clients that say the very same things.
    sender: tuple[object, object] = (None, None)
    #: Of its body, in bytes.
    size: int = 0


#: Gives the step to reply with, and the id of its episode. It is cancelled if the client hangs up.
Answer = Callable[[Call], Awaitable[tuple[Step, str]]]


def chat_api(name: str, answer: Answer, stopping: asyncio.Event) -> FastAPI:
    """An app that serves the model `name`. It belongs behind a Gate."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tracegym"}
    unseen = set(_HINTS)

    async def models(_: HTTPRequest) -> Response:
        return json_response({"object": "list", "data": [card]})

    async def model(http: HTTPRequest) -> Response:
        """Every name is answered by the one model, so that an app need not change the one it sends."""
        return json_response(card | {"id": http.path_params["model"]})

    async def complete(http: HTTPRequest) -> Response:
        body = http.state.body
        call = _call(http)
        for hint in sorted(each for each in unseen if body.get(each) is not None):
            unseen.remove(hint)
            warn(f"A request has {hint}, which the gateway does not pass on. The model uses its default.")
        working = asyncio.ensure_future(_while_wanted(answer(call), http, stopping))
        working.add_done_callback(lambda done: done.cancelled() or done.exception())  # its client may be gone
        if body.get("stream") and not (await asyncio.wait([working], timeout=HEARTBEAT))[0]:
            unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_late_stream(working, body), 200, unbuffered, "text/event-stream")
        step, episode = await working
        headers, told = {EPISODE_HEADER: episode}, {"episode_id": episode}
        if body.get("stream"):
            return Response("".join(write_stream(step, body, told)), 200, headers, "text/event-stream")
        return json_response(write_response(step, body) | told, 200, headers)

    for base in BASES:
        app.add_route(f"{base}/chat/completions", complete, ["POST"])
        app.add_route(f"{base}/models", models, ["GET"])
        app.add_route(f"{base}/models/{{model:path}}", model, ["GET"])
    for kind in (Refusal, TracegymError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    return app


def checked_name(name: str, what: str) -> str:
    if not 0 < len(name := name.strip()) <= _LONGEST_NAME or not name.isprintable():
        raise InputError(f"The name of the {what} must be 1 to {_LONGEST_NAME} printable characters.")
    return name


def _call(http: HTTPRequest) -> Call:
    body, in_url, in_header = http.state.body, http.path_params.get("episode"), _header(http, EPISODE_HEADER)
    names = {checked_name(each, "episode") for each in (in_url, in_header) if each is not None}
    if len(names) > 1:
        raise InputError(f"The URL and {EPISODE_HEADER} name different episodes. Give one of them.")
    request = accept_request({field: value for field, value in body.items() if field not in _HINTS})
    if not request.messages:
        raise InputError("The request has no messages. Send at least one.")
    if (role := _header(http, ROLE_HEADER)) is not None:
        request = request.model_copy(update={"agent": checked_name(role, "role")})
    sender = hash(str(body.get("user"))), http.client
    return Call(request, next(iter(names), None), sender, http.state.size)


def _header(http: HTTPRequest, name: str) -> str | None:
    """curl sends UTF-8, and Node sends Latin-1."""
    text = http.headers.get(name)
    try:
        return text and text.encode("latin-1").decode()
    except UnicodeDecodeError:
        return text


async def _while_wanted(
    work: Awaitable[tuple[Step, str]], http: HTTPRequest, stopping: asyncio.Event
) -> tuple[Step, str]:
    """Cancelling the work is what frees its place in the sampler's batch."""

    async def hang_up() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    ends: list[asyncio.Future[Any]] = [working, *map(asyncio.ensure_future, (hang_up(), stopping.wait()))]
    try:
        await asyncio.wait(ends, return_when="FIRST_COMPLETED")
        if not working.done():
            raise Refusal(503, "stopping", "The gateway is stopping.")
        return working.result()
    finally:
        for each in ends:
            each.cancel()


async def _late_stream(working: asyncio.Future[tuple[Step, str]], body: dict[str, Any]) -> AsyncIterator[str]:
    """Comments, which clients skip, until the reply is stored. It is too late for a header or a status."""
    while not working.done():
        yield ": waiting\n\n"
        await asyncio.wait([working], timeout=HEARTBEAT)
    try:
        step, episode = working.result()
    except (Refusal, TracegymError) as error:
        yield server_event(_as_error(error)[1])
    else:
        yield "".join(write_stream(step, body, {"episode_id": episode}))


def _as_error(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, LimitError):  # the code on which frameworks trim their history
        error = Refusal(400, "context_length_exceeded", str(error))
    return (error.status, error.body) if isinstance(error, Refusal) else write_error(error)


async def _explain(http: HTTPRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        route = f"{http.method} {http.scope['path'][:200]}"
        remedy = "The gateway serves POST /v1/chat/completions and GET /v1/models: end the base URL in /v1."
        if route.endswith("/responses"):
            remedy = "The gateway does not serve the Responses API. Set the app to use chat completions."
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        refusal = Refusal(error.status_code, code, f"There is no route {route}. {remedy}")
        return refusal.response(**error.headers or {})
    status, body = _as_error(error)
    return json_response(body, status)
