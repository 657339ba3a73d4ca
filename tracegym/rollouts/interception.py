"""Holds Python code in this process to the fence that it runs behind.

Audit events (PEP 578) tell of most connections and programs. None tells of data sent on a connection that is
open already, or of work handed to another thread, so those functions are wrapped. All of it is put in place
at the first episode of a user's agent, and does nothing outside one.
"""

import asyncio
import contextvars
import importlib
import os
import queue
import shutil
import socket
import ssl
import sys
import sysconfig
import threading
from asyncio.selector_events import BaseSelectorEventLoop
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from multiprocessing.pool import Pool, ThreadPool
from multiprocessing.process import BaseProcess
from pathlib import PurePath
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from tracegym.rollouts.context import Context, running
from tracegym.rollouts.fence import Blocked, Fence, behind, is_address, parse_host, standing

#: Clients that connect in native code, where nothing here can see it.
_UNSEEN = (
    *("psycopg", "psycopg2", "MySQLdb", "mariadb", "pyodbc", "pymssql", "cx_Oracle", "ldap"),
    *("_mysql_connector", "pycurl", "curl_cffi", "primp", "confluent_kafka"),
)
#: These start a program only to learn about the machine, as any installed library may while it is imported.
_ASKING = ("platform.", "uuid.", "distro.", "ctypes.util.", "langsmith.env.", "importlib._bootstrap.")
#: How the frameworks run a tool object.
_TOOL_METHODS = ("run", "arun", "run_json", "stream")
_LIBRARIES = (sysconfig.get_path("stdlib"), "<frozen ", f"{PurePath(__file__).parents[1]}{os.sep}")

#: The fences of the episodes that are running.
_raised: list[Fence] = []
#: The threads that an agent's module started when it was imported, each with the last fence since then.
_imported = WeakKeyDictionary[threading.Thread, Fence | None]()
#: The threads that have asked for episodes. They are the user's own, whatever they take from a queue.
callers = WeakSet([threading.main_thread()])
#: In `fence`, that of whoever queued the last item that this thread took.
_taken = threading.local()
#: Where this process has accepted connections. To answer on one is not to reach a server.
_served: set[Any] = set()


@contextmanager
def fenced(fence: Fence) -> Iterator[None]:
    """Holds the block to the fence, and every task and thread that it starts."""
    _install()
    _watch_mcp()
    if "grpc" in sys.modules:
        _watch_grpc()
    if not fence.allowed.any_host:
        if not isinstance(loop := asyncio.get_running_loop(), BaseSelectorEventLoop):
            _refuse_unseen(fence, type(loop).__module__.partition(".")[0])
        for library in filter(sys.modules.get, _UNSEEN):
            _refuse_unseen(fence, library)
    _raised.append(fence)
    _imported.update(dict.fromkeys(list(_imported), fence))
    fence.stopped.add_done_callback(lambda _: _raised.remove(fence))
    with behind(fence):
        yield


@contextmanager
def importing_agent() -> Iterator[None]:
    """Threads that the block starts are the agent's from its first episode on, also between episodes."""
    before = set(threading.enumerate())
    yield
    _imported.update(dict.fromkeys(set(threading.enumerate()) - before))


def _refuse_unseen(fence: Fence, library: str) -> None:
    if not fence.allowed.reaches(library, None):
        raise fence.refuse(
            f"{library} is loaded, and tracegym cannot block the connections that it makes. "
            f"To run the agent all the same, add --allow-host {library}."
        )


# Whose code is running


def _fence(*, even_mcp: bool = False) -> Fence | None:
    """The fence that holds the calling code. An MCP client may start or reach its server."""
    fence = standing.get(None)
    if _takes_over():
        last = _imported.get(threading.current_thread()) if _imported else None
        fence = getattr(_taken, "fence", fence or (last and next(iter(_raised), last)))
    if fence is not None:
        for frame in _frames():
            if not even_mcp and _module(frame).startswith("mcp.client."):
                _watch_mcp()
                return None
            if fence.live and _is_live_tool(frame, fence):
                return None
    return fence


def _takes_over() -> bool:
    """Whether the calling code has no running episode of its own."""
    try:
        fence = standing.get()
    except LookupError:
        return True
    return fence is not None and fence.stopped.done()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES) or "-packages" in frame.f_code.co_filename


def _is_live_tool(frame: FrameType, fence: Fence) -> bool:
    """One that was not wrapped is known by its name."""
    if (code := frame.f_code) is fence.entry:
        return False
    if code is _trusted.__code__ or (code.co_name in fence.live and not _is_library(frame)):
        return True
    tool = frame.f_locals.get("self") if code.co_name in _TOOL_METHODS else None
    return any(getattr(tool, key, None) == name for key in ("name", "tool_name") for name in fence.live)


def _trusted(job: Callable[[], Any]) -> Any:
    """Marks the stack, since `asyncio.to_thread` and the like put their own context back."""
    return job()


def _only_asks() -> bool:
    for frame in _frames():
        if not _is_library(frame) or _module(frame) == "asyncio.events.":
            return False
        if _module(frame).startswith(_ASKING):
            return True
    return False


# What is stopped


def _run(program: Any = "Python", *_: Any) -> None:
    if (fence := _fence()) and not fence.allowed.programs and not _only_asks():
        name = os.fsdecode(program) if isinstance(program, str | bytes | PurePath) else "Python"
        # A whole command line may be given by mistake, and its arguments may be secret.
        raise fence.program(PurePath(name if shutil.which(name) else name.strip().partition(" ")[0]).name)


def _reach(sock: socket.socket, address: Any = None) -> None:
    """With no address, the one that the socket is connected to."""
    if not (fence := _fence()) or sock.family == getattr(socket, "AF_NETLINK", None):
        return
    if sock.family == getattr(socket, "AF_PACKET", None):
        address = ("packets", None)
    elif address is None:
        with suppress(OSError):
            address = None if sock.getsockname() in _served else sock.getpeername()
    if address:  # a socket pair has none
        host, port = address[:2] if isinstance(address, tuple) else (address, None)
        host = _text(host).replace("\0", "@") or "localhost"
        if not isinstance(address, tuple) and not host.startswith("@"):
            host = os.path.abspath(host)  # noqa: PTH100 - as the user would write it
        if not fence.allowed.reaches(host, port or None):
            raise fence.connection(host, port)


def _look_up(host: Any, port: Any = None, *, reverse: bool = False) -> None:
    if host and (fence := _fence()):
        name, number = _text(host), int(_text(port)) if _text(port).isdigit() else None
        if number:
            allowed = fence.allowed.reaches(name, number)
        else:
            allowed = (is_address(name) and not reverse) or fence.allowed.looks_up(name)
        if not allowed:
            raise fence.connection(name, number)


def _import(name: str, file: str | None, *_: Any) -> None:
    """A part of the library is loading, so it is really there."""
    library, dot, _part = name.partition(".")
    if library == "grpc" and library not in sys.modules and _fence():
        _watch_grpc()
    if library in _UNSEEN and (dot or file) and (fence := _fence()):
        _refuse_unseen(fence, library)


def _text(value: Any) -> str:
    return os.fsdecode(bytes(value)) if isinstance(value, bytes | bytearray) else str(value)


_EVENTS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(["socket.connect", "socket.sendto", "socket.sendmsg"], _reach),
    "socket.getaddrinfo": lambda host, port, *_: _look_up(host, port),
    "socket.gethostbyname": _look_up,
    "socket.gethostbyaddr": partial(_look_up, reverse=True),
    "socket.getnameinfo": lambda address: _look_up(address[0], reverse=True),
    **dict.fromkeys(["subprocess.Popen", "os.exec", "os.posix_spawn", "os.startfile"], _run),
    "os.spawn": lambda _, program, *__: _run(program),
    "os.system": lambda _: _run("sh"),
    **dict.fromkeys(["os.fork", "os.forkpty"], _run),
    "import": _import,
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        _EVENTS[event](*arguments)


def _send(original: Any, sock: socket.socket, /, *args: Any, **options: Any) -> Any:
    try:
        _reach(sock)
    except Blocked:
        if sock.type == socket.SOCK_STREAM:  # httpx ignores the error, and would wait for a reply
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
        raise
    return original(sock, *args, **options)


def _send_to(original: Any, sock: socket.socket, /, *args: Any) -> Any:
    """Their audit events come only after a name in the address has been looked up."""
    if args and isinstance(args[-1], tuple):
        _reach(sock, args[-1])
    return original(sock, *args)


def _accept(original: Any, listener: socket.socket) -> Any:
    connection, address = original(listener)
    with suppress(OSError):
        _served.add(connection.getsockname())
    return connection, address


def _resolve(original: Any, /, host: Any, *args: Any, **options: Any) -> Any:
    answers = original(host, *args, **options)
    if host and (fence := _fence()):
        fence.allowed.resolved(_text(host), answers)
    return answers


def _use_process(original: Any, /, *args: Any, **options: Any) -> Any:
    _run()
    return original(*args, **options)


def _call_grpc(original: Any, method: Any, /, *args: Any, **options: Any) -> Any:
    """It connects in native code. An asyncio channel does not tell its server, so that is named `grpc`."""
    if (fence := _fence()) and not fence.allowed.reaches("grpc", None):
        host, port = "grpc", None
        with suppress(AttributeError, ValueError):
            host, port = parse_host(_text(method._target).removeprefix("dns:///"))
        if not fence.allowed.reaches(host, port):
            raise fence.connection(host, port)
    return original(method, *args, **options)


def _ask_mcp(original: Any, session: Any, /, request: Any, *args: Any, **options: Any) -> Any:
    """The client may list its server's tools, but to call one is to act."""
    asked = getattr(request, "root", request)
    if getattr(asked, "method", None) == "tools/call" and (fence := _fence(even_mcp=True)):
        anything = fence.allowed.any_host and fence.allowed.programs
        if not anything and asked.params.name not in fence.live:
            raise fence.tool(asked.params.name)
        fence.tools.add(asked.params.name)
    return original(session, request, *args, **options)


# How the fence follows work to other threads


@contextmanager
def _within(context: Context | None, fence: Fence | None) -> Iterator[None]:
    token = running.set(context)
    try:
        with behind(fence):
            yield
    finally:
        running.reset(token)


def _start_thread(original: Any, thread: threading.Thread) -> Any:
    context, fence, job = running.get(), _fence(), thread.run

    def run() -> None:
        del vars(thread)["run"]  # or the thread would hold its episode for ever
        running.set(context)
        if fence is not None:
            standing.set(fence)
        job()

    if context or fence:
        vars(thread)["run"] = run
    return original(thread)


def _submit(original: Any, pool: Any, /, *args: Any, **options: Any) -> Any:
    """For a pool's method whose first argument is the function to run."""
    if isinstance(pool, Pool) and not isinstance(pool, ThreadPool):
        return _use_process(original, pool, *args, **options)
    context, fence = running.get(), _fence()
    if fence is None and standing not in contextvars.copy_context():
        return original(pool, *args, **options)
    function, *rest = args or [options.pop("func")]
    trusted = fence is None and standing.get() is not None

    def run(*args: Any, **options: Any) -> Any:
        with _within(context, fence):
            return _trusted(partial(function, *args, **options)) if trusted else function(*args, **options)

    with _within(None, None):  # a thread that the pool starts now goes on to do others' work
        return original(pool, run, *rest, **options)


def _create_task(original: Any, loop: Any, /, *args: Any, **options: Any) -> Any:
    if standing.get(None) is not None and _fence() is None:
        options["context"] = (options.get("context") or contextvars.copy_context()).copy()
        options["context"].run(standing.set, None)
    return original(loop, *args, **options)


def _put(original: Any, jobs: "queue.Queue[Any]", item: Any) -> None:
    if (fence := _fence()) or standing in contextvars.copy_context():
        vars(jobs).setdefault("_tracegym_fences", {}).setdefault(id(item), []).append(fence)
    original(jobs, item)


def _get(original: Any, jobs: "queue.Queue[Any]") -> Any:
    """A queue that no episode has used, such as a pool of clients, says nothing of whose work this is."""
    item, marks = original(jobs), vars(jobs).get("_tracegym_fences")
    if marks is not None:
        fence = marks[id(item)].pop(0) if id(item) in marks else None
        if not marks.get(id(item), True):
            del marks[id(item)]
        if _takes_over() and threading.current_thread() not in callers:
            _taken.fence = fence
    return item


# How it is all put in place


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    setattr(owner, name, wrapped)


@cache
def _install() -> None:
    sys.addaudithook(_audit)
    for name in ("send", "sendall", "sendfile"):
        _wrap(socket.socket, name, _send)
    for name in ("send", "write"):
        _wrap(ssl.SSLSocket, name, _send)
    for name in ("connect", "connect_ex", "sendto"):
        _wrap(socket.socket, name, _send_to)
    _wrap(socket.socket, "accept", _accept)
    _wrap(socket, "getaddrinfo", _resolve)
    _wrap(BaseProcess, "start", _use_process)
    _wrap(ProcessPoolExecutor, "submit", _use_process)
    _wrap(threading.Thread, "start", _start_thread)
    _wrap(ThreadPoolExecutor, "submit", _submit)
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        _wrap(Pool, name, _submit)
    _wrap(asyncio.BaseEventLoop, "create_task", _create_task)
    # Not `put` and `get`: a worker that was started earlier is already waiting inside its `get`.
    # Nor `LifoQueue`, in which urllib3 keeps the connections that any thread may take next.
    for kind in (queue.Queue, queue.PriorityQueue):
        _wrap(kind, "_put", _put)
        _wrap(kind, "_get", _get)


@cache
def _watch_grpc() -> None:
    for module in map(importlib.import_module, ("grpc._channel", "grpc.aio._channel")):
        for kind in (each for name, each in vars(module).items() if name.endswith("MultiCallable")):
            for name in vars(kind).keys() & {"__call__", "with_call", "future"}:
                _wrap(kind, name, _call_grpc)


def _watch_mcp() -> None:
    """mcp is slow to import, so this waits until the agent has."""
    if session := getattr(sys.modules.get("mcp.client.session"), "ClientSession", None):
        _wrap_session(session)


@cache
def _wrap_session(session: type) -> None:
    _wrap(session, "send_request", _ask_mcp)
