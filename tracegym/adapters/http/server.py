"""Opens a port and serves an app on it with uvicorn, on the caller's loop or in a thread of its own."""

import asyncio
import atexit
import errno
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tracegym.adapters.http import KEY_VARIABLE
from tracegym.core.errors import InputError
from tracegym.core.system.threads import Worker

_BACKLOG = 2048
#: Longer than clients keep an idle connection, so that none is closed just as a call is sent on it.
_KEEP_ALIVE_SECONDS = 620


def is_loopback(host: str) -> bool:
    """Judged as it is written: any other name could resolve elsewhere."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, *, keyed: bool, what: str = "the gateway") -> socket.socket:
    """Clients that connect before anything serves the socket wait."""
    host = host.strip("[]")
    if not keyed and not is_loopback(host):
        raise InputError(
            f"Other machines could reach {what} on {host!r}, so it needs a key. "
            f"Set {KEY_VARIABLE}, or leave out --host."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        made = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use on {host}. Choose another --port.") from error
        raise InputError(
            f"Cannot listen on {host!r}, port {port}: {error}. Check --host and --port."
        ) from error
    # asyncio turns Nagle's algorithm off only for a socket that names its protocol. It costs 40 ms a call.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, made.detach())


def address_of(listener: socket.socket, url_key: str | None = None) -> str:
    """Where this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    return f"{address}/{url_key}" if url_key else address


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.answering, self.unwanted = asyncio.Event(), asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Ctrl-C belongs to whoever started the server."""
        yield

    async def main_loop(self) -> None:
        """Unfinished requests get a second more. uvicorn would print a traceback for each that it ended."""
        self.answering.set()
        await self.unwanted.wait()
        for each in self.servers:
            each.close()
        if tasks := self.server_state.tasks:
            await asyncio.wait(tasks, timeout=1)
        if tasks:
            for connection in [*self.server_state.connections]:
                connection.transport.abort()
            await asyncio.sleep(0)  # for uvicorn to see that nobody waits for their replies
            for task in tasks:
                task.cancel()


@asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    """Serve on the running loop."""

    async def until_cancelled(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(asyncio.CancelledError):
            await app(scope, receive, send)

    config = uvicorn.Config(
        until_cancelled,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # a URL may hold a secret
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=3,
    )
    server = _Server(config)
    running = asyncio.ensure_future(server.serve([listener]))
    running.add_done_callback(lambda _: server.answering.set())
    try:
        await server.answering.wait()
        if not running.done():
            yield
    finally:
        server.unwanted.set()
        await running


class Background:
    """`serve` sets `_started` once it answers, and returns when `_stop` is set. Then `resources` close."""

    def __init__(self, serve: Callable[[], Coroutine[Any, Any, None]], resources: ExitStack) -> None:
        self._started, self._stop = futures.Future[None](), futures.Future[None]()
        self._stop.set_running_or_notify_cancel()

        def run() -> None:
            with resources:
                asyncio.run(serve())

        with closing(Worker()) as thread:
            self._running = thread.submit(run)
        futures.wait([self._started, self._running], return_when="FIRST_COMPLETED")
        if self._running.done():
            self._running.result()
        atexit.register(self.close)

    def wait(self) -> None:
        """Serve until Ctrl-C, or until another thread calls `close`."""
        with self, suppress(KeyboardInterrupt):
            while not futures.wait([self._running], timeout=0.5).done:
                pass

    def close(self) -> None:
        """Stop serving."""
        atexit.unregister(self.close)
        with suppress(futures.InvalidStateError):
            self._stop.set_result(None)
        self._running.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
