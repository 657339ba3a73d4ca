"""The pipes to a sandbox's first process, `supervisor.sh`. Nothing that comes from them is trusted."""

import os
import re
import selectors
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

Process = subprocess.Popen[bytes]
_CHUNK = 1 << 16
#: Room for the mark and status that end a stream.
_TAIL = 64


@dataclass
class Stream:
    """The first `most` bytes of one reply on stdout or stderr."""

    ending: re.Pattern[bytes]
    most: int
    kept: bytearray = field(default_factory=bytearray)
    size: int = 0
    tail: bytes = b""
    #: What followed the mark, once it has come.
    status: str | None = None

    def add(self, chunk: bytes) -> None:
        self.kept += chunk[: max(0, self.most - len(self.kept))]
        self.size += len(chunk)
        self.tail = (self.tail + chunk[-_TAIL:])[-_TAIL:]
        if found := self.ending.search(self.tail):
            self.status = found[1].decode()
            self.size -= len(found[0])
            del self.kept[self.size :]

    @property
    def flooded(self) -> bool:
        return self.size > self.most + (_TAIL if self.status is None else 0)


class Reply:
    def __init__(self, mark: str, most: int) -> None:
        ending = re.compile(mark.encode() + rb" ?(\w*)\n\Z")
        self.out, self.err = Stream(ending, most), Stream(ending, most)
        #: Whether the sandbox itself has ended.
        self.broken = False

    @property
    def whole(self) -> bool:
        return self.out.status is not None and self.err.status is not None

    @property
    def flooded(self) -> bool:
        return self.out.flooded or self.err.flooded


class Channel:
    def __init__(self, start: Callable[[], Process]) -> None:
        started: Future[Process] = Future()
        # Linux sends bwrap's death signal when the *thread* that started it ends, so it gets its own.
        threading.Thread(target=_keep, args=([start], started), daemon=True).start()
        self.process = started.result()
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self._pipes = self.process.stdin, self.process.stdout, self.process.stderr
        self._lock = threading.Lock()
        os.set_blocking(self.process.stdin.fileno(), False)

    def exchange(self, request: bytes, reply: Reply, seconds: float, drain: bool = False) -> None:
        """Send, and read until the reply is whole, the time is up or (unless `drain`) there is too much."""
        deadline, unsent = time.monotonic() + seconds, memoryview(request)
        with self._lock, selectors.PollSelector() as ready:
            stdin, stdout, stderr = self._pipes
            if stdin.closed:
                reply.broken = True
                return
            ready.register(stdin, selectors.EVENT_WRITE)
            ready.register(stdout, selectors.EVENT_READ, reply.out)
            ready.register(stderr, selectors.EVENT_READ, reply.err)
            while (
                not reply.whole and (drain or not reply.flooded) and (left := deadline - time.monotonic()) > 0
            ):
                for key, _ in ready.select(min(left, 60)):
                    if key.data is None:
                        unsent = unsent[_write(key.fd, unsent) :]
                        if not unsent:
                            ready.unregister(stdin)
                    elif chunk := os.read(key.fd, _CHUNK):
                        key.data.add(chunk)
                    else:
                        ready.unregister(key.fileobj)
                if not ready.get_map():
                    reply.broken = True
                    return

    def close(self) -> None:
        """From any thread. An exchange that is under way ends as broken."""
        self.process.kill()
        with self._lock:
            # The pipes stay open until the last process inside has gone.
            if not self._pipes[0].closed:
                self._pipes[0].close()
                self._wait_for_end()
            for pipe in self._pipes:
                pipe.close()
        self.process.wait()

    def _wait_for_end(self) -> None:
        deadline = time.monotonic() + 3
        with selectors.PollSelector() as ready:
            key = ready.register(self._pipes[1], selectors.EVENT_READ)
            while (
                (left := deadline - time.monotonic()) > 0 and ready.select(left) and os.read(key.fd, _CHUNK)
            ):
                pass


def _write(descriptor: int, data: memoryview) -> int:
    try:
        return os.write(descriptor, data[:_CHUNK])
    except BlockingIOError:
        return 0
    except BrokenPipeError:
        return len(data)


def _keep(start: list[Callable[[], Process]], started: Future[Process]) -> None:
    """`start` is emptied, or this thread would keep a dropped sandbox alive."""
    try:
        process = start.pop()()
    except Exception as error:  # noqa: BLE001 - handed to whoever waits
        started.set_exception(error)
        return
    started.set_result(process)
    process.wait()
