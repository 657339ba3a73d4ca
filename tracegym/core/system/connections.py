"""Has Linux ask before a program, or any process that it starts, reaches a server (seccomp_unotify(2)).

A network namespace would do for blocking, but it needs rights that containers lack, does not cover Unix
sockets, and cannot say what was tried. The keeper imports this, so it uses the standard library alone.
As a script, it tries all of it once, and exits with 0 if it works here.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from queue import SimpleQueue

#: Whether a host and port may be reached. The port is 0 for a Unix socket, and LOOK_UP for a name.
Judge = Callable[[str, int], bool]
LOOK_UP = -1

_CALLS = ("socket", "connect", "listen", "sendto", "sendmsg", "sendmmsg")
#: The kind of program as in linux/audit.h, the number of seccomp(2), and those of the calls above.
_MACHINES = {
    "x86_64": (0xC000003E, 317, (41, 42, 50, 44, 46, 307)),
    "aarch64": (0xC00000B7, 277, (198, 203, 201, 206, 211, 269)),
}
#: No filter sees what is asked of io_uring.
_IO_URING_SETUP = 425
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ASK, _ABSENT = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER, _CONTINUE = 38, 1, 8, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTICE, _MESSAGE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QI4xQ40x")
_AF_NETLINK, _AF_PACKET, _DNS = 16, 17, 53
#: The C library tries these by itself, and does without them. They would look names up for it.
_SERVICES = ("/run/nscd/", "/run/systemd/resolve/", "/run/avahi-daemon/")
#: These only say who a user is.
_ACCOUNTS = ("/run/systemd/userdb/", "/var/lib/sss/")


def watch(judge: Judge) -> None:
    """Covers the calling thread, and all that it starts from now on. Raises OSError where it cannot."""
    if sys.platform != "linux" or os.uname().machine not in _MACHINES or sys.maxsize < 1 << 32:
        raise OSError("it needs Linux on x86-64 or ARM64")
    kind, seccomp, numbers = _MACHINES[os.uname().machine]
    lines = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, kind), (_RETURN, 0, 0, _ABSENT), (_LOAD, 0, 0, 0)]
    for number, result in {**dict.fromkeys(numbers, _ASK), _IO_URING_SETUP: _ABSENT}.items():
        lines += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, result)]
    lines.append((_RETURN, 0, 0, _ALLOW))
    rules = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *line) for line in lines))
    # First, or the thread that answers would have to ask too.
    handed, watcher = SimpleQueue[int](), _Watcher(cache(judge), dict(zip(numbers, _CALLS, strict=True)))
    threading.Thread(target=lambda: watcher.serve(handed.get()), daemon=True).start()
    libc, word = ctypes.CDLL(None, use_errno=True), ctypes.c_long
    libc.prctl(_NO_NEW_PRIVILEGES, *map(word, (1, 0, 0, 0)))
    program = struct.pack("HP", len(lines), ctypes.addressof(rules))
    if (listener := libc.syscall(*map(word, (seccomp, _SET_FILTER, _NEW_LISTENER)), program)) < 0:
        raise OSError(f"seccomp failed: {os.strerror(ctypes.get_errno())}")
    handed.put(listener)


class _Watcher:
    def __init__(self, judge: Judge, calls: dict[int, str]) -> None:
        self._judge, self._calls, self._thread = judge, calls, 0
        #: By inode: the program's own servers, and its sockets that are connected to a name server.
        self._listening: set[int] = set()
        self._resolving: set[int] = set()

    def serve(self, listener: int) -> None:
        """Once the listener is closed, the calls fail."""
        with open(listener, "rb", buffering=0):
            while True:
                try:
                    fcntl.ioctl(listener, _RECEIVE, notice := bytearray(_NOTICE.size))
                except (FileNotFoundError, InterruptedError):  # the caller got a signal
                    continue
                key, self._thread, _, number, _, _, *arguments = _NOTICE.unpack(notice)
                try:
                    passes = self._passes(self._calls[number], *arguments)
                except PermissionError:  # it forbids others to read its memory
                    passes = self._judge("*", 0)
                except (OSError, ValueError, OverflowError, IndexError, struct.error):
                    passes = False
                answer = (0, _CONTINUE) if passes else (-errno.ECONNREFUSED, 0)
                with suppress(FileNotFoundError):
                    fcntl.ioctl(listener, _SEND, struct.pack("=QqiI", key, 0, *answer))

    def _passes(self, call: str, first: int, second: int, third: int, _: int, to: int, size: int) -> bool:
        first, count = first & 0xFFFFFFFF, third & 0xFFFFFFFF
        if call == "socket":
            return first != _AF_PACKET or self._judge("packets", 0)
        inode = os.stat(path := f"/proc/{self._thread}/fd/{first}").st_ino  # noqa: PTH116 - starts sooner
        if call == "listen":
            self._listening.add(inode)
            return True
        if call == "connect":
            host, port = self._address(second, count)
            self._resolving.discard(inode)
            if port == _DNS and os.getxattr(path, "system.sockprotoname").startswith(b"UDP"):
                self._resolving.add(inode)
                return True
            # The C library connects to port 0, and sends nothing, to sort a name's addresses.
            return port == 0 or self._reaches(host, port)
        if call == "sendto":
            return self._may_send(inode, to, size & 0xFFFFFFFF, second, True)
        headers = self._read(second, _MESSAGE.size * min(count, 1024) if call == "sendmmsg" else 56)
        messages = _MESSAGE.iter_unpack(headers.ljust(_MESSAGE.size, b"\0"))
        return all(self._may_send(inode, name, length, parts, False) for name, length, parts in messages)

    def _may_send(self, inode: int, to: int, size: int, data: int, direct: bool) -> bool:
        host, port = self._address(to, size)
        if port == _DNS or (not host and inode in self._resolving):
            data = data if direct else struct.unpack("=Q", self._read(data, 8))[0]
            return self._judge(".".join(_labels(self._read(data, 12 + 256)[12:])), LOOK_UP)
        return self._reaches(host, port)

    def _reaches(self, host: str, port: int | None) -> bool:
        if not host or host.startswith(_ACCOUNTS):
            return True
        if host.startswith("/") and not os.path.exists(host):  # noqa: PTH110 - it fails by itself
            return True
        return not host.startswith(_SERVICES) and (self._is_own(host, port) or self._judge(host, port or 0))

    def _is_own(self, host: str, port: int | None) -> bool:
        """Whether one of the program's own processes listens there."""
        if not self._listening:
            return False
        if port is None:
            return any(
                int(row[6]) in self._listening and self._located(row[7]) == host
                for row in _table("unix", 7)
                if row[7:]
            )
        return (host.removeprefix("::ffff:").startswith("127.") or host in ("::1", "::", "0.0.0.0")) and any(
            int(row[9]) in self._listening and row[1].endswith(f":{port:04X}")
            for row in (*_table("tcp"), *_table("tcp6"))
        )

    def _address(self, at: int, size: int) -> tuple[str, int | None]:
        """The host is empty where no server is meant, and the port is None for a Unix socket."""
        data = self._read(at, min(size, 128)) if at and size else bytes(2)
        family, port = int.from_bytes(data[:2], sys.byteorder), int.from_bytes(data[2:4], "big")
        if family in (socket.AF_INET, socket.AF_INET6):
            return socket.inet_ntop(family, data[4:8] if family == socket.AF_INET else data[8:24]), port
        if family == socket.AF_UNIX:
            path = data[2:].partition(b"\0")[0] or data[2:].replace(b"\0", b"@")
            return self._located(os.fsdecode(path)), None
        return "" if family in (socket.AF_UNSPEC, _AF_NETLINK) else "packets", None

    def _located(self, path: str) -> str:
        folder = f"/proc/{self._thread}/cwd"
        return path if path.startswith("@") else os.path.realpath(os.path.join(folder, path))  # noqa: PTH118

    def _read(self, at: int, size: int) -> bytes:
        with open(f"/proc/{self._thread}/mem", "rb", buffering=0) as memory:  # noqa: PTH123
            return os.pread(memory.fileno(), size, at)


def _labels(question: bytes) -> Iterator[str]:
    while question and (size := question[0]):
        yield question[1 : 1 + size].decode("ascii", "replace")
        question = question[1 + size :]


def _table(name: str, most: int = -1) -> list[list[str]]:
    with suppress(FileNotFoundError), open(f"/proc/net/{name}", errors="surrogateescape") as file:  # noqa: PTH123
        return [line.rstrip("\n").split(maxsplit=most) for line in file][1:]
    return []


def _try() -> None:
    """A child connects to a socket of its own that does not listen."""
    asked = SimpleQueue[str]()

    def judge(host: str, port: int) -> bool:
        asked.put(host)
        return False

    watch(judge)
    code = "import socket as s; own = s.socket(s.AF_UNIX); own.bind(''); own.connect_ex(own.getsockname())"
    os.waitpid(os.posix_spawn(sys.executable, [sys.executable, "-I", "-S", "-c", code], os.environ), 0)
    if asked.empty() or not asked.get().startswith("@"):
        raise OSError("it needs Linux 5.5 or later, and the right to read a child's memory")


if __name__ == "__main__":
    try:
        _try()
    except OSError as error:
        sys.exit(str(error))
