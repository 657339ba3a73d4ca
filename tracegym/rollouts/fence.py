"""Which servers and programs a user's agent may reach during an episode.

It guards against accidents, not against hostile code. `interception` holds code in this process to it.
"""

import ipaddress
import os
import re
import shlex
import socket
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

ANY_HOST = "*"
LOCALHOST = "localhost"
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>\w[\w.-]*))(?::(?P<port>[0-9]{1,5}))?")
#: None in tracegym's own work for an episode, and not set at all in code that has nothing to do with one.
standing: ContextVar["Fence | None"] = ContextVar("tracegym_fence")


class Blocked(PermissionError):
    """An OSError, so that a client cleans up as it does when a server refuses it."""


@dataclass
class Allowed:
    """What `--allow-host` and `--allow-programs` say."""

    hosts: Sequence[str] = ()
    programs: bool = False
    #: What each name has resolved to. A connection is made to an address, and names change theirs.
    _addresses: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set), compare=False)

    def __post_init__(self) -> None:
        self._pairs = [parse_host(each) for each in self.hosts]

    @property
    def any_host(self) -> bool:
        return ANY_HOST in self.hosts

    def reaches(self, host: str, port: int | None) -> bool:
        """With no port, whether any port of the host may be reached."""
        host = _canonical(host)
        fitting = [name for name, wanted in self._pairs if port is None or wanted in (None, port)]
        if self.any_host or any(host == name or host in self._addresses[name] for name in fitting):
            return True
        if host != LOCALHOST and not is_address(host):
            return False
        for name in fitting:
            if not (name == LOCALHOST or name.startswith(("/", "@")) or is_address(name)):
                with behind(None), suppress(OSError, UnicodeError):
                    self.resolved(name, socket.getaddrinfo(name, None))
        return any(host in self._addresses[name] for name in fitting)

    def looks_up(self, name: str) -> bool:
        """A look-up tells the name to a server, unless this machine knows the answer."""
        return _canonical(name) in (LOCALHOST, socket.gethostname().lower()) or self.reaches(name, None)

    def resolved(self, name: str, answers: Sequence[Any]) -> None:
        """`answers` are those of `socket.getaddrinfo`."""
        self._addresses[_canonical(name)].update(_canonical(each[4][0]) for each in answers)


@dataclass(eq=False)
class Fence:
    """One episode's. It stays up when the episode is over, for the threads that outlive it."""

    allowed: Allowed
    #: Is given the name under which an attempt is counted, and the message for the user.
    report: Callable[[str, str], None]
    #: Ends the whole run with this message.
    refuse: Callable[[str], Exception]
    #: Done once the episode is over.
    stopped: Future[Any]
    #: The names in `--live-tools`.
    live: Collection[str] = ()
    #: Gains the name of each MCP tool that was called.
    tools: set[str] = field(default_factory=set)
    #: The agent function's own code, which is no live tool even if it has the name of one.
    entry: object = None

    def connection(self, host: str, port: int | None = None) -> Blocked:
        """Counts a blocked attempt, and gives its error. So do the next two."""
        target = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}") if port else host
        flag = f"--allow-host {shlex.quote(target)}"
        return self._block(f"connect {target}", f"reach {target}", flag)

    def program(self, name: str) -> Blocked:
        return self._block(f"run {name}", f"start a program ({name})", "--allow-programs")

    def tool(self, name: str) -> Blocked:
        return self._block(f"call {name}", f"call the MCP tool {name} by itself", f"--live-tools {name}")

    def _block(self, name: str, deed: str, flag: str) -> Blocked:
        name, deed, flag = (re.sub(r"[^ -~]", "?", each)[:300] for each in (name, deed, flag))
        message = f"The agent tried to {deed}, and was blocked. To allow it in every episode, add {flag}."
        with behind(None):
            self.report(name, message)
        return Blocked(message)


@contextmanager
def behind(fence: Fence | None) -> Iterator[None]:
    """With None, the block may do anything: it is tracegym's, the benchmark's, or a live tool's."""
    token = standing.set(fence)
    try:
        yield
    finally:
        with suppress(ValueError):  # an abandoned coroutine is closed in another context
            standing.reset(token)


def parse_host(text: str) -> tuple[str, int | None]:
    """The host and port of one `--allow-host`. Raises ValueError."""
    if text == ANY_HOST or text.startswith(("/", "@")) or is_address(text):
        return _canonical(text), None
    found = _HOST.fullmatch(text)
    if not found or not 0 < int(found["port"] or 1) < 1 << 16 or not is_address(found["v6"] or "::"):
        raise ValueError("write HOST or HOST:PORT, as in intel.example.com:443, a Unix socket's path, or *")
    return _canonical(found["v6"] or found["name"]), int(found["port"]) if found["port"] else None


def is_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False


def _canonical(host: str) -> str:
    """One spelling for each host, so that a client which tries ::1 before 127.0.0.1 is not stopped."""
    if host.startswith(("/", "@")):
        return os.path.realpath(host) if host.startswith("/") else host
    if is_address(host):
        address = ipaddress.ip_address(host.partition("%")[0])
        host = str(getattr(address, "ipv4_mapped", None) or address)
        return LOCALHOST if host in ("127.0.0.1", "::1", "0.0.0.0", "::") else host
    with suppress(UnicodeError):
        host = host.encode("idna").decode()
    return host.lower().removesuffix(".")
