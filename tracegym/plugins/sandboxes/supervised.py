"""A sandbox of real programs: one supervised process tree for an episode, however it is isolated."""

import mmap
import secrets
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import resources

from pydantic import Field

from tracegym.core.errors import InfraError, InputError, TracegymError
from tracegym.core.noun import Settings
from tracegym.core.protocols import CommandResult
from tracegym.plugins.sandboxes import contents
from tracegym.plugins.sandboxes.channel import Channel, Process, Reply

MAX_BYTES = 1 << 30
#: Seconds to start, and to end a command's processes. Both are long, since the machine may be busy.
_START, _STOP = 300, 20
ENVIRONMENT = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "TZ": "UTC",
    # Numerical libraries would otherwise start a thread for each core, and pass the process limit.
    "OMP_NUM_THREADS": "1",
}


class SandboxLimits(Settings):
    seconds: float = Field(default=30, gt=0, description="For one command.")
    memory: int = Field(default=1 << 30, ge=16 << 20, description="Bytes, for all processes together.")
    processes: int = Field(default=128, ge=8, description="Processes and threads at once.")
    disk: int = Field(default=128 << 20, ge=1 << 16, description="New bytes in each writable folder.")
    output: int = Field(default=1 << 20, ge=1, description="Bytes from one command, on each stream.")


class SupervisedSandbox(ABC):
    """A command that passes a limit is ended, and its result says so. The episode goes on.

    A command that calls `exec PROGRAM` or sets a trap on EXIT keeps its files, but not its variables or
    its change of folder.
    """

    def __init__(self, files: Mapping[str, bytes], **limits: float) -> None:
        self.limits = SandboxLimits(**limits)
        self._files = contents.checked_files(files)
        if (size := sum(map(len, self._files.values()))) > MAX_BYTES:
            raise InputError(f"A sandbox takes {MAX_BYTES:,} bytes of files, and this task has {size:,}.")
        if reason := self.missing():
            raise InputError(reason)
        self._running, self._changing, self._closed = threading.Lock(), threading.Lock(), False
        self._end: Callable[[], object] = lambda: None
        self._start()

    @staticmethod
    @abstractmethod
    def missing() -> str | None:
        """Why it cannot run here, and how to get it."""

    @abstractmethod
    def _spawn(self, program: list[str], folders: Mapping[str, int]) -> Process:
        """Start `program` as process 1, with three pipes, and with these writable folders of these sizes."""

    def _ulimits(self) -> str:
        return f"-c 0 -n 1024 -d {self.limits.memory >> 10}"

    def _start(self) -> None:
        mark, packed, limits = secrets.token_hex(16), contents.archive(self._files), self.limits
        arguments = [mark, len(packed), limits.memory, self._ulimits()]
        taken = sum(len(content) + mmap.PAGESIZE for content in self._files.values())
        folders = {str(contents.FOLDER): taken + limits.disk, "/tmp": limits.disk, "/run/shell": 4 << 20}
        program = ["bash", "-c", _script(), "supervisor", *map(str, arguments)]
        try:
            self._channel = Channel(partial(self._spawn, program, folders))
        except (OSError, InfraError) as error:
            self._stop()
            raise InfraError(f"The sandbox did not start: {error}") from error
        self._end = weakref.finalize(self, self._channel.close)
        reply = Reply(mark, 4096)
        self._channel.exchange(packed, reply, _START, drain=True)
        if not reply.whole:
            self._stop()
            cause = reply.err.kept.decode(errors="replace").strip() or "it gave no answer"
            raise InfraError(f"The sandbox did not start: {cause}")

    def _stop(self) -> None:
        self._end()

    def run(self, command: str) -> CommandResult:
        stdout, result = self.run_binary(command, self.limits.output)
        return result.model_copy(update={"stdout": stdout.decode(errors="replace")})

    def run_binary(self, command: str, most: int) -> tuple[bytes, CommandResult]:
        """Up to `most` bytes of stdout as they are, and the rest of the result."""
        with self._running:
            if self._closed:
                raise TracegymError(contents.CLOSED)
            if len(text := contents.command_bytes(command)) > contents.MAX_COMMAND:
                return b"", contents.TOO_LONG
            mark = secrets.token_hex(16)
            reply = Reply(mark, most)
            self._channel.exchange(b"%s %s\0" % (mark.encode(), text), reply, self.limits.seconds)
            for _ in range(_STOP):
                if not reply.whole and not reply.broken:
                    # Several, since bash's `read` drops a byte that comes just as it times out.
                    self._channel.exchange(b"\0" * 64, reply, 1, drain=True)
            code, note = self._verdict(reply, most)
            if not reply.whole:
                self._start_again()
                note += "The sandbox stopped answering, and was started again with the task's first files.\n"
        stderr = reply.err.kept.decode(errors="replace")
        stderr += "\n" * bool(note and stderr and not stderr.endswith("\n")) + note
        return bytes(reply.out.kept), CommandResult(stderr=stderr, exit_code=code)

    def _verdict(self, reply: Reply, most: int) -> tuple[int, str]:
        status = reply.out.status or ""
        if reply.flooded:
            return 137, f"Stopped at the output limit of {most:,} bytes.\n"
        if status == "memory":
            return 137, f"Stopped at the memory limit of {self.limits.memory >> 20:,} MiB.\n"
        if status.isdigit():
            return int(status), ""
        if reply.broken:
            return 137, ""
        return 124, f"Stopped at the time limit of {self.limits.seconds:g} s.\n"

    def _start_again(self) -> None:
        """A command can cause this, so it is no InfraError: that would take the episode out of the rate."""
        with self._changing:
            if self._closed:
                raise TracegymError(contents.CLOSED)
            self._stop()
            self._start()

    def close(self) -> None:
        with self._changing:
            if not self._closed:
                self._closed = True
                self._stop()


@cache
def _script() -> str:
    return resources.files(__package__).joinpath("supervisor.sh").read_text("utf-8")
