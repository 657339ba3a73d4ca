"""Talks to one vLLM server."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from ssl import SSLContext
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2
import torch

from tracegym.core.errors import InfraError, InputError, describe
from tracegym.core.threads import wait
from tracegym.plugins.models.vllm.addresses import KEY_VARIABLE

#: A reply comes whole, after its wait in the server's queue. An episode has its own, shorter limit.
_TIMEOUT = httpx2.Timeout(3600, connect=10)


class Answer(NamedTuple):
    status: int
    #: The JSON object, or an empty one.
    body: dict[str, Any]
    #: What the server said, on one line.
    text: str


class Server:
    """`log` is the file that a server of our own writes to."""

    def __init__(self, url: str, key: str | None = None, log: str | None = None) -> None:
        self.url, self._key = url, key or os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has characters that a header cannot hold. Set it again.")
        self.ours = log is not None
        #: Whether it shares the trainer's GPU, and is to sleep while that is in use.
        self.sleeps = False
        self.local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        self._label = f"vLLM server at {url}" + (f" (its log is {log})" if log else "")

    def __str__(self) -> str:
        return self._label

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    async def call(
        self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None
    ) -> Answer:
        """GET, or POST with a body. Raises InfraError if no answer comes."""
        # A client for each call: a pooled connection belongs to one event loop.
        async with httpx2.AsyncClient(
            headers=self.headers,
            timeout=timeout or _TIMEOUT,
            verify=_certificates(),
            trust_env=not self.local,
        ) as client:
            try:
                response = await client.request("GET" if body is None else "POST", self.url + path, json=body)
            except httpx2.HTTPError as error:
                raise InfraError(f"The {self} cannot be reached ({describe(error)}).") from error
        try:
            found = response.json()
        except ValueError:
            found = None
        found = found if isinstance(found, dict) else {}
        text = "" if response.is_success else " ".join(str(_message(found) or response.text).split())
        return Answer(
            response.status_code, found, (text.replace(self._key, "[key]") if self._key else text)[:600]
        )

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """Inside the block its weights are in the host's memory, and it has no cache. It needs sleep mode."""
        self._switch("/sleep?level=1")
        yield
        gc.collect()
        torch.cuda.empty_cache()  # what torch keeps for reuse would leave it no room to wake
        self._switch("/wake_up")

    def _switch(self, path: str) -> None:
        if (answer := wait(self.call(path, {}, 600))).status != 200:
            raise InfraError(
                f"The {self} failed at {path} (status {answer.status}: {answer.text}). "
                "If it lacked memory, lower vllm_memory."
            )

    async def load_adapter(self, name: str, path: str) -> Answer:
        return await self.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}, 600)

    async def unload_adapter(self, name: str) -> Answer:
        return await self.call("/v1/unload_lora_adapter", {"lora_name": name}, 30)


def _message(body: dict[str, Any]) -> object:
    error = body.get("error")
    return error.get("message") if isinstance(error, dict) else error


@cache
def _certificates() -> SSLContext:
    return httpx2.create_ssl_context()
