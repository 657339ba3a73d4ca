"""A running gateway: the routes that record and score."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from fastapi import Request, Response
from pydantic import Field

from tracegym.adapters.http.gate import Gate, Refusal, json_response, url_key_for
from tracegym.adapters.http.openai import BASES, Call, chat_api, checked_name
from tracegym.adapters.http.server import Background, address_of, serving
from tracegym.app.gateway.backend import Backend
from tracegym.app.gateway.episodes import Episodes
from tracegym.app.gateway.settings import ServeSettings
from tracegym.core.errors import InputError, TracegymError
from tracegym.core.noun import Settings
from tracegym.core.system.threads import Worker
from tracegym.core.trajectory import Step

T = TypeVar("T")


class _Verdict(Settings):
    score: float | None = Field(default=None, ge=0, le=1)
    answer: str | None = None


class Gateway(Background):
    """What `tracegym.serve` returns. When it stops, calls being sampled get a 503 and `resources` close."""

    def __init__(
        self,
        model: Backend,
        episodes: Episodes,
        listener: socket.socket,
        key: str | None,
        settings: ServeSettings,
        resources: ExitStack,
    ) -> None:
        self._url_key = url_key_for(listener, key)
        #: The base URL for a client, which ends in /v1.
        self.url = f"{address_of(listener, self._url_key)}/v1"
        self.model_name = model.name
        self._model, self._episodes, self._settings = model, episodes, settings
        #: All of the store's work is done here, in order, so that the event loop never waits for the disk.
        self._writer = Worker()
        resources.callback(self._writer.close)
        super().__init__(partial(self._serve, listener, key), resources)

    async def _serve(self, listener: socket.socket, key: str | None) -> None:
        stopping, idle = asyncio.Event(), self._settings.idle
        app = chat_api(self.model_name, self._answer, stopping)
        for base in BASES:
            app.add_route(f"{base}/episodes/{{scored:path}}/score", self._score, ["POST"])
        gate = Gate(app, key, int(self._settings.max_body_mb * 2**20), url_key=self._url_key)
        try:
            async with serving(gate, listener):
                self._started.set_result(None)
                stop = asyncio.wrap_future(self._stop)
                while not (await asyncio.wait([stop], timeout=min(max(idle / 4, 0.05), 60)))[0]:
                    await self._write(partial(self._episodes.expire, idle))
                stopping.set()
        finally:
            await self._write(self._episodes.close)

    async def _write(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._writer.submit(work))

    async def _answer(self, call: Call) -> tuple[Step, str]:
        try:
            step = await self._model.complete(call.request)
        except TracegymError as error:
            await self._write(partial(self._episodes.fail, call, error))
            raise
        return await self._write(partial(self._episodes.record, call, step))

    async def _score(self, http: Request) -> Response:
        name, remedy = checked_name(http.path_params["scored"], "episode"), "`score`, `answer` or both"
        try:
            verdict = _Verdict(**http.state.body)
        except InputError as error:
            raise InputError(f"{str(error)[:300]} Send {remedy}.") from None
        if verdict.score is None and not verdict.answer:
            raise InputError(
                f"The score is empty. Send {remedy}: 1 is solved, and `answer` is the right one."
            )
        run = await self._write(partial(self._episodes.score, name, verdict.score, verdict.answer))
        if run is None or run.score is None:
            remedy = "Give the `episode_id` of a reply, or the name that its calls were sent with."
            raise Refusal(404, "episode_not_found", f"There is no episode {name!r}. {remedy}")
        return json_response({"episode_id": run.id, "status": run.status, "score": run.score.outcome})
