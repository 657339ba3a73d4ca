"""One command in a new bashkit interpreter, from a sandbox's state to its next.

bashkit's own snapshot of files is slow, and drops their times. So they are carried over one by one.
"""

import shlex
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cache

from bashkit import Bash, BashError, ExecutionProfile, FileSystem

from tracegym.plugins.sandboxes.interpreter.builtins import builtins
from tracegym.plugins.sandboxes.interpreter.messages import Entry, Job, Outcome, State
from tracegym.plugins.sandboxes.interpreter.refusals import refusal


class Shell:
    def __init__(self, job: Job) -> None:
        self._job = job
        #: What the command's output must say, whatever the command did with its own stderr.
        self._faults: list[str] = []
        self._bash = self._with_files()
        self._stdout, self._stderr, self._status, self._whole = "", "", 0, False
        if job.state.shell is not None:
            try:
                self._bash.restore_snapshot(job.state.shell)
            except BashError as error:
                self._job = job._replace(state=job.state._replace(shell=None))
                self._faults.append(f"The earlier variables, functions and folder could not be kept: {error}")

    def _with_files(self) -> Bash:
        job = self._job
        bash = Bash(
            profile=ExecutionProfile.Hardened,
            cwd=job.folder,
            # A command is given `job.seconds`. Setting the files' times must not run out of them.
            timeout_seconds=max(job.seconds, 60),
            custom_builtins=builtins(self._faults),
        )
        disk, pipes, by_time = bash.fs(), [], defaultdict[int, list[str]](list)
        for path, entry in job.state.files.items():
            if entry.kind == "symlink":
                disk.symlink(entry.content.decode(), path)
                continue
            if entry.kind == "fifo":
                pipes.append(f"mkfifo {shlex.quote(path)}")
            else:
                if entry.kind == "directory":
                    disk.mkdir(path, recursive=True)
                else:
                    disk.write_file(path, entry.content)
                disk.chmod(path, entry.mode)
            by_time[entry.modified].append(path)
        times = [f"touch -d @{modified} {shlex.join(paths)}" for modified, paths in by_time.items()]
        bash.execute_sync("\n".join([*pipes, *times, f"RANDOM={job.seed}"]))
        return bash

    def run(self) -> None:
        job = self._job
        if cause := refusal(job.command, job.state.files):
            self._stderr, self._status = f"Not run: {cause}\n", 126
            return
        result = self._bash.execute_sync(job.command, timeout_seconds=job.seconds)
        self._stdout, self._stderr, self._status = result.stdout, result.stderr, result.exit_code
        self._whole = result.error is None
        if result.stdout_truncated or result.stderr_truncated:
            self._faults.append("The output was cut at its limit of 256 KiB.")

    def outcome(self) -> Outcome:
        """A command that was ended keeps no variables: they may be too large to restore."""
        shell = self._bash.snapshot(exclude_filesystem=True) if self._whole else self._job.state.shell
        files = dict(_walk(self._bash.fs(), "", _stock()))
        stderr = self._stderr
        for fault in self._faults:
            if fault not in stderr:
                stderr += "\n" * bool(stderr and not stderr.endswith("\n")) + f"{fault}\n"
        return Outcome(State(files, shell), self._stdout, stderr, self._status or int(bool(self._faults)))


@cache
def _stock() -> frozenset[str]:
    """The folders and read-only files that a new interpreter has by itself."""
    return frozenset(dict(_walk(Bash(profile=ExecutionProfile.Hardened).fs(), "", ())))


def _walk(disk: FileSystem, folder: str, skipped: Container[str]) -> Iterator[tuple[str, Entry]]:
    for found in disk.read_dir(folder or "/"):
        path, about = f"{folder}/{found['name']}", found["metadata"]
        kind = about["file_type"]
        if path not in skipped:
            content = disk.read_file(path) if kind == "file" else b""
            content = disk.read_link(path).encode() if kind == "symlink" else content
            yield path, Entry(kind, about["mode"], int(about["modified"]), content)
        if kind == "directory" and path not in ("/proc", "/dev/fd"):
            yield from _walk(disk, path, skipped)
