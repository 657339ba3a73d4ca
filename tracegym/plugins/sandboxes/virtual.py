"""A shell that exists only in memory: the bashkit interpreter, with no network and no host files.

bashkit cannot stop every command, nor bound its memory. So a sandbox is only its state, and each command
runs in one of a few shared processes, which ends at a limit and takes no state with it.
"""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from tracegym.core.errors import InfraError, InputError, TracegymError
from tracegym.core.protocols import CommandResult
from tracegym.plugins.sandboxes import contents, interpreter
from tracegym.plugins.sandboxes.contents import FOLDER, MODIFIED
from tracegym.plugins.sandboxes.interpreter.messages import MEMORY, OUT_OF_MEMORY, Entry, Job, Outcome, State
from tracegym.rollouts.fence import behind

#: The interpreter holds files and pipes in memory, so little could be done with more.
MAX_BYTES = 1_000_000
SECONDS = 5
#: Commands that run at once, over all sandboxes.
_PROCESSES = 8


class VirtualSandbox:
    def __init__(self, files: Mapping[str, bytes], seconds: float = SECONDS) -> None:
        checked = contents.checked_files(files)
        if (size := sum(map(len, checked.values()))) > MAX_BYTES:
            raise InputError(
                f"The virtual sandbox takes {MAX_BYTES:,} bytes of files, and this task has {size:,}. "
                "Use `--sandbox bubblewrap`."
            )
        folders = {FOLDER, *(FOLDER / folder for path in checked for folder in path.parents)}
        entries = {str(each): Entry("directory", 0o755, MODIFIED) for each in sorted(folders)}
        for path, content in checked.items():
            entries[str(FOLDER / path)] = Entry("file", contents.mode(content), MODIFIED, content)
        self._state: State | None = State(entries)
        self._seconds, self._commands, self._lock = seconds, 0, threading.Lock()

    @staticmethod
    def missing() -> None:
        """It runs wherever tracegym does."""

    def run(self, command: str) -> CommandResult:
        with self._lock:
            if (state := self._state) is None:
                raise TracegymError(contents.CLOSED)
            if len(text := contents.command_bytes(command)) > contents.MAX_COMMAND:
                return contents.TOO_LONG
            self._commands += 1
            job = Job(state, str(FOLDER), text.decode(), self._seconds, self._commands)
            outcome = _pool.run(job)
            self._state = self._state and outcome.state  # it may have been closed meanwhile
        return CommandResult(stdout=outcome.stdout, stderr=outcome.stderr, exit_code=outcome.exit_code)

    def close(self) -> None:
        self._state = None


class _Process:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            with behind(None):  # it is no program of an agent's
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", interpreter.__name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env=os.environ | {"PYTHONPATH": paths, "RUST_BACKTRACE": "0"},
                    start_new_session=True,  # so that Ctrl-C is not taken for a command's failure
                )
        except OSError as error:
            self._log.close()
            raise InfraError(f"The sandbox did not start: {error}") from error
        assert self._process.stdin and self._process.stdout
        self._jobs, self._outcomes = self._process.stdin, self._process.stdout
        try:
            pickle.load(self._outcomes)
        except (EOFError, pickle.UnpicklingError):
            raise InfraError(f"The sandbox did not start: {self.close()[-500:]}") from None

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: Job) -> Outcome:
        try:
            pickle.dump(job, self._jobs)
            self._jobs.flush()
            outcome: Outcome | str = pickle.load(self._outcomes)
        except (OSError, EOFError, pickle.UnpicklingError):
            return self._stopped(job)
        except BaseException:
            self.close()  # or its answer would go to the next command
            raise
        if isinstance(outcome, str):
            raise InputError(
                f"The virtual sandbox cannot hold the files: {outcome}. Use `--sandbox bubblewrap`."
            )
        return outcome

    def _stopped(self, job: Job) -> Outcome:
        """A command can cause this, so it is no InfraError: that would take the episode out of the rate."""
        log = self.close()
        if "Timeout (" in log:
            status, cause = 124, f"Stopped at the time limit of {job.seconds:g} s."
        elif self._process.returncode == OUT_OF_MEMORY or "memory" in log.lower():
            status, cause = 137, f"Stopped at the memory limit of {MEMORY >> 20} MiB."
        else:
            status, cause = 137, "The command crashed the shell."
        return Outcome(job.state, "", f"{cause} Files and variables are as they were before it.\n", status)

    def close(self) -> str:
        """What it wrote on stderr."""
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._jobs.close()
        with self._log, self._outcomes:
            self._log.seek(0)
            return self._log.read().decode(errors="replace").strip()


class _Pool:
    def __init__(self) -> None:
        self._idle: list[_Process] = []
        self._places = threading.Semaphore(_PROCESSES)

    def run(self, job: Job) -> Outcome:
        with self._places:
            process = self._take()
            try:
                return process.run(job)
            finally:
                if process.alive:
                    self._idle.append(process)

    def _take(self) -> _Process:
        with suppress(IndexError):
            while not (process := self._idle.pop()).alive:
                process.close()
            return process
        return _Process()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


_pool = _Pool()
atexit.register(_pool.close)
if hasattr(os, "register_at_fork"):  # a fork must not use its parent's pipes
    os.register_at_fork(after_in_child=partial(_Pool.__init__, _pool))
