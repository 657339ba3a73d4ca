"""Hosted models, through litellm."""

import asyncio
import os
import random
import threading
import time
from functools import cache
from typing import Any

from tracegym.core.errors import InfraError, InputError, LimitError, TracegymError, describe
from tracegym.core.step import Request, Step
from tracegym.core.wire import read_response, write_request

#: The longest wait, in seconds, before each further attempt.
RETRY_DELAYS = (1.0, 4.0)


class LiteLLMModel:
    """`litellm:provider/model`. The key and base URL come from litellm's environment variables."""

    def __init__(self, name: str) -> None:
        self.name = f"litellm:{name}"
        self._model = name
        self._litellm = litellm = _import_litellm()
        try:
            litellm.get_llm_provider(name)
        except Exception as error:  # litellm raises several kinds, a bare Exception among them
            raise InputError(
                f"litellm knows no provider for {name!r}. Write litellm:PROVIDER/MODEL, such as "
                "litellm:openai/gpt-4o-mini; https://docs.litellm.ai/docs/providers lists them."
            ) from error
        # The list also has addresses and versions, which have defaults.
        wanted = litellm.validate_environment(name)["missing_keys"]
        if keys := [key for key in wanted if key.endswith(("_KEY", "_TOKEN")) and key not in os.environ]:
            raise InputError(f"{self.name} has no key. Set {' and '.join(keys)} in the environment.")

    async def complete(self, request: Request) -> Step:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._retry(request), _loop()))

    async def _retry(self, request: Request) -> Step:
        for delay in RETRY_DELAYS:
            try:
                return await self._ask(request)
            except InfraError:
                # Rollouts that were throttled together should not come back together.
                await asyncio.sleep(delay * random.SystemRandom().uniform(0.5, 1))
        return await self._ask(request)

    async def _ask(self, request: Request) -> Step:
        started_at, clock = time.time(), time.monotonic()
        try:
            response = await self._litellm.acompletion(
                model=self._model, **write_request(request), max_retries=0
            )
        except Exception as error:  # litellm's own kinds, and whatever a provider's library raises
            raise self._explain(error) from error
        if not response.choices:
            raise InfraError(f"{self.name} sent a reply with no message in it.")
        seconds = time.monotonic() - clock
        return read_response(
            request, response.model_dump(), model=self.name, started_at=started_at, seconds=seconds
        )

    def _explain(self, error: Exception) -> TracegymError:
        cause, status = describe(error), getattr(error, "status_code", 500)
        if isinstance(error, self._litellm.ContextWindowExceededError):
            return LimitError(f"The prompt does not fit the context of {self.name}. {cause}")
        if status in (401, 402, 403):
            return InputError(f"{self.name} refused the key. Check the key and its account. {cause}")
        if status == 404:
            return InputError(f"{self.name} was not found. Check its name and the base URL. {cause}")
        if 400 <= status < 500 and status not in (408, 409, 429):
            return InputError(f"{self.name} refused the request. Change it, or use another model. {cause}")
        return InfraError(f"{self.name} did not answer. {cause}")


def _import_litellm() -> Any:
    # Without these, litellm downloads its price list and other tables.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    try:
        import litellm
    except ImportError as error:
        raise InputError(
            f"The model 'litellm' needs the 'litellm' extra ({error}). Install tracegym again with it: "
            'in its checkout, pip install ".[litellm]"'
        ) from error
    litellm.suppress_debug_info = True  # or it prints advice on stdout with each error
    return litellm


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """litellm keeps connections and a logging task on the loop that called it, so that loop must last."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tracegym-litellm", daemon=True).start()
    return loop
