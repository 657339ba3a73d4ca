"""The gateway's model, on an event loop of its own: tokenising a long prompt must not stall the server."""

import asyncio
import os
import re
import time
from concurrent import futures
from contextlib import closing
from typing import Any

from tracegym.core.errors import InputError, TracegymError, describe, without_keys
from tracegym.core.protocols import Model
from tracegym.core.system.threads import Worker
from tracegym.core.trajectory import Request, Step
from tracegym.plugins.models.litellm import LiteLLMModel

#: Seconds that a model gets to drop its calls when the gateway stops.
_GRACE = 10


class Backend:
    """`port` is the gateway's own. Raises InputError if the model would call it."""

    def __init__(self, model: Model, port: int) -> None:
        self.name = model.name
        self._model, self._port, self._base_variables = model, port, _base_variables(model)
        self._refuse_a_circle()
        loop, self._stop = futures.Future[asyncio.AbstractEventLoop](), asyncio.Event()

        async def run() -> None:
            loop.set_result(asyncio.get_running_loop())
            await self._stop.wait()

        with closing(Worker()) as thread:
            self._running = thread.submit(lambda: asyncio.run(run()))
        ends: list[futures.Future[Any]] = [loop, self._running]
        futures.wait(ends, return_when="FIRST_COMPLETED")
        if self._running.done():
            self._running.result()
        self._loop = loop.result()

    async def complete(self, request: Request) -> Step:
        """Raises only TracegymError, with no key in its message."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._ask(request), self._loop))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        futures.wait([self._running], timeout=_GRACE)

    async def _ask(self, request: Request) -> Step:
        started, clock = time.time(), time.monotonic()
        try:
            self._refuse_a_circle()  # litellm reads the variables at each call
            if not isinstance(step := await self._model.complete(request), Step):
                raise TypeError(f"`complete` returned a {type(step).__name__}. Return a Step.")
        except (Exception, SystemExit) as cause:  # noqa: BLE001 - the backend's code
            error = TracegymError(f"The model {self.name} failed: {describe(cause)}")
            error = cause if isinstance(cause, TracegymError) else error
            error.args = (without_keys(str(error)),)
            raise error from None
        timing = {} if step.started_at else {"started_at": started, "seconds": time.monotonic() - clock}
        return step.model_copy(update={"agent": request.agent, **timing})

    def _refuse_a_circle(self) -> None:
        name = next(filter(os.environ.get, self._base_variables), None)
        own = rf"http://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):{self._port}(/|$)"
        if name and re.match(own, os.environ[name], re.IGNORECASE):
            raise InputError(
                f"{name} is this gateway's own address, so {self.name} would call the gateway without end. "
                "Set it for the app only."
            )


def _base_variables(model: Model) -> list[str]:
    """Those that tell a hosted model where its server is. The first that is set counts."""
    if not isinstance(model, LiteLLMModel):
        return []
    import litellm

    provider = litellm.get_llm_provider(model.name.removeprefix("litellm:"))[1].upper()
    return [f"{provider}_BASE_URL", f"{provider}_API_BASE"]
