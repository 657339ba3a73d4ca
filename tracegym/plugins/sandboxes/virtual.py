"""A shell that exists only in memory: the bashkit interpreter, with no network and no host files."""

import threading
from collections.abc import Mapping
from pathlib import PurePosixPath

from bashkit import Bash, ExecutionProfile

from tracegym.core.errors import InputError
from tracegym.core.protocols import CommandResult

_HOME = PurePosixPath("/task")
#: bashkit's time limit is cooperative and it has no cap on total memory, so large inputs could pass both.
MAX_BYTES = 1_000_000
SECONDS = 5


class VirtualSandbox:
    def __init__(self, files: Mapping[str, bytes], seconds: float = SECONDS) -> None:
        if (size := sum(map(len, files.values()))) > MAX_BYTES:
            raise InputError(
                f"The virtual sandbox takes {MAX_BYTES:,} bytes of files, and this task has {size:,}."
            )
        self._seconds = seconds
        self._lock = threading.Lock()
        self._shell = self._start()
        disk = self._shell.fs()
        disk.mkdir(str(_HOME), recursive=True)
        for name, content in files.items():
            disk.mkdir(str((_HOME / name).parent), recursive=True)
            disk.write_file(str(_HOME / name), content)
        # Otherwise `ls -l` and $RANDOM would differ between runs of one task.
        self._shell.execute_sync("RANDOM=1; find . -exec touch -t 202401010000 {} +")

    def _start(self) -> Bash:
        return Bash(profile=ExecutionProfile.Hardened, cwd=str(_HOME), timeout_seconds=self._seconds)

    def run(self, command: str) -> CommandResult:
        with self._lock:
            result = self._shell.execute_sync(command.encode(errors="replace").decode())
            if "timeout" in (result.error or ""):
                # A background job would make later commands time out too. Files and variables carry over.
                state, self._shell = self._shell.snapshot(), self._start()
                self._shell.restore_snapshot(state)
        return CommandResult(stdout=result.stdout, stderr=result.stderr, exit_code=result.exit_code)

    def close(self) -> None:
        self._shell.cancel()
