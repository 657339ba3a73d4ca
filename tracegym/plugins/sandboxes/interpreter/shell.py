"""One command in a new bashkit interpreter, from a sandbox's state to its next.

bashkit's own snapshot of files is slow, and drops their times. So they are carried over one by one.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from functools import cache

from bashkit import Bash, BashError, ExecutionProfile, FileSystem

from tracegym.plugins.sandboxes.interpreter.builtins import REPLACED, builtins
from tracegym.plugins.sandboxes.interpreter.messages import Entry, Job, Outcome, State

#: bashkit leaves a longer range unexpanded. It stops at these words and bytes, counted once for each brace.
_RANGE, _WORDS, _BYTES = 10_000, 100_000, 10 << 20
_NUMBERS = re.compile(r"([-+]?\d{1,30})\.\.([-+]?\d{1,30})(?:\.\.[-+]?(\d{1,30}))?")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.[-+]?(\d{1,30}))?")
_COMMAND = r"(?:^|[;&|(`\n])\s*"
_SCRIPT = re.compile(
    rf"""(?:(?:\b(?:bash|sh|source)|{_COMMAND}\.) +(?:-\w+ +)*|{_COMMAND}(?=\S*/))["']?([\w./-]+)"""
)
_SIZE = re.compile(
    r"\b(?:head|od|xxd|hexdump)\b[^|;&\n]*? (?:-[cNln]|--[a-z-]*bytes)[ =]*(\d{1,30})([kKMG]?)"
)
_QUOTED = re.compile(r"""\\.|'[^']*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
#: After these, quoted text may be run, or a quote may be none.
_RUNS_QUOTED = re.compile(r"\b(?:eval|sh|bash|source|trap)\b|\$\(|[`#]|<<")
_UNITS = {"": 1, "k": 1 << 10, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def refusal(command: str, files: Mapping[str, Entry]) -> str | None:
    """The cause and the remedy. The scripts that the command runs count too."""
    names = tuple({f"/{path.rpartition('/')[2]}" for path in _SCRIPT.findall(command)})
    scripts = [each.content.decode(errors="replace") for path, each in files.items() if path.endswith(names)]
    return next((cause for text in (command, *scripts) for cause in _causes(text)), None)


def _causes(text: str) -> Iterator[str]:
    values = dict(re.findall(r"\b(\w{1,64})=(\d+)\b", text))
    text = re.sub(r"\$(?:(\w+)|\{(\w+)\})", lambda found: values.get(found[1] or found[2], found[0]), text)
    for word in (text if _RUNS_QUOTED.search(text) else _QUOTED.sub("x", text)).split():
        if "{" in word and _expands_too_far(word):
            yield f"{word[:60]} expands past this shell's limit. Use seq or a loop, or expand less at once."
    if device := re.search(r"/dev/(u?random|zero)\b", text):
        # `tr -dc` keeps as little as one byte in 25.
        most = 1 << 20 if device[1] == "zero" else 256 if re.search(r"\btr +-\w*d", text) else 8192
        if any(int(count) * _UNITS[unit] > most for count, unit in _SIZE.findall(text)):
            yield f"{device[0]} ends early in this shell. Take at most {most:,} bytes at once, or use dd."
    if re.search(r"\bprintf\b[^|;&\n]{0,9999}\\x0(?:0|(?![0-9a-fA-F]))", text):
        yield r"this shell's printf drops \x00. Write it as \000."
    if program := re.search(rf"{_COMMAND}(?:/usr)?/bin/({'|'.join(REPLACED)})\b", text):
        yield f"call {program[1]} by its name, with no folder."


def _expands_too_far(word: str) -> bool:
    #: For the word and each open brace: where it began, the words of its ended parts, and those of its last.
    levels, braces = [[0, 0, 1]], 0
    for at, letter in enumerate(word):
        if letter == "{":
            levels.append([at + 1, 0, 1])
        elif letter == "," and len(levels) > 1:
            levels[-1][1:] = sum(levels[-1][1:]), 1
        elif letter == "}" and len(levels) > 1:
            start, ended, last = levels.pop()
            if (length := _range_length(word[start:at])) > _RANGE:
                return True
            count = 1 if '":' in word[start:at] else length or ended + last  # JSON is always in quotes
            levels[-1][2] *= count
            braces += count > 1
    counted = levels[0][2] * braces
    return counted > _WORDS or counted * len(word) > _BYTES


def _range_length(text: str) -> int:
    if found := _NUMBERS.fullmatch(text):
        span = int(found[1]) - int(found[2])
    elif found := _LETTERS.fullmatch(text):
        span = ord(found[1]) - ord(found[2])
    else:
        return 0
    return abs(span) // (int(found[3] or 1) or 1) + 1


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
