"""The `tasks:` benchmark: a file of prompts, files and answers, with no Python."""

import json
import os
from collections import Counter
from collections.abc import Iterator

from tracegym.core.benchmark import Benchmark, Environment, ExpertScript
from tracegym.core.errors import InputError
from tracegym.core.hashing import derive_seed
from tracegym.core.message import ToolCall
from tracegym.core.protocols import Sandbox
from tracegym.core.registry import registry
from tracegym.core.splits import likeness
from tracegym.core.system.progress import note
from tracegym.core.trajectory import SPLITS, Task
from tracegym.plugins.benchmarks.answers import is_right
from tracegym.plugins.benchmarks.shell import shell_tool
from tracegym.plugins.benchmarks.tasks.cases import Case, cases_of
from tracegym.plugins.benchmarks.tasks.files import Folder
from tracegym.plugins.benchmarks.tasks.records import read_records, split_of
from tracegym.plugins.sandboxes.virtual import MAX_BYTES as VIRTUAL_BYTES

MAX_OUTPUT = 4000
_WITH_FILES = "Use the shell. The task's files are in its folder. Reply with the answer alone."
_WITHOUT = "Reply with the answer alone."


class TaskFile(Benchmark):
    """Reads and checks the whole file when it is made. `FILE@test` puts all its tasks in that split."""

    finite = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, _, whole = os.fspath(path).rpartition("@")
        if whole not in SPLITS or os.path.lexists(path):
            self._path, whole = os.fspath(path), ""
        if not self._path.strip():
            raise InputError("The benchmark tasks: has no path. Write it as tasks:quiz.yaml.")
        found = os.path.expanduser(self._path)  # noqa: PTH111 - Path's raises on ~nobody
        if not os.path.lexists(found) or os.path.isdir(found):  # noqa: PTH112 - Path's raises on a long name
            raise InputError(
                f"There is no task file {self._path}. Give a YAML, JSON, JSONL, CSV or xlsx file, "
                f"followed by nothing or by one of {', '.join('@' + split for split in SPLITS)}."
            )
        heading, top, records = read_records(self._path)
        if not records:
            raise InputError(f"{self._path} has no tasks. Give each a prompt and an answer.")
        # Not any reference, as --sandbox may be: a task file must not be able to run Python.
        if heading.sandbox and heading.sandbox not in (names := registry().entries("sandbox")):
            raise top.fault(
                "sandbox", f"there is none named {heading.sandbox!r}. Choose from {', '.join(names)}."
            )
        cases = cases_of(records, Folder(self._path), split_of(top, heading.split))
        self._cases = {case.task.id: case for case in cases}
        self._tasks = [
            case.task.model_copy(update={"split": whole or case.task.split, "group": _group(case)})
            for case in cases
        ]
        has_files = any(case.files for case in cases)
        self.sandbox = (heading.sandbox or "virtual") if has_files else None
        self.system_prompt = (heading.system_prompt or "").strip() or (_WITH_FILES if has_files else _WITHOUT)
        sizes = Counter(task.split for task in self._tasks)
        self._sizes = ", ".join(f"{sizes[split]} {split}" for split in SPLITS)
        hint = " To evaluate on all of them, add @test to the file's name." * (sizes["test"] < len(cases))
        note(f"The task file has {len(cases)} task{'s' * (len(cases) > 1)}: {self._sizes}.{hint}")

    def tasks(self, split: str, seed: int) -> Iterator[Task]:
        """The seed shuffles the train split. It has no say in the others."""
        if not (tasks := [task for task in self._tasks if task.split == split]):
            raise InputError(
                f"{self._path} has no task in its {split} split ({self._sizes}). Give tasks a `split`, "
                f"or put all of them in this one with tasks:{self._path}@{split}."
            )
        return iter(sorted(tasks, key=lambda task: derive_seed(task.id, seed if split == "train" else 0)))

    def open(self, task: Task) -> Environment:
        if not (files := self._case(task).files) or self.sandbox is None:
            return Environment()
        start = registry().load("sandbox", self.sandbox)
        sandbox: Sandbox = start({name: file.read() for name, file in files.items()})
        return Environment(tools=[shell_tool(sandbox, MAX_OUTPUT)], close=sandbox.close)

    def verify(self, task: Task, environment: Environment, answer: str) -> bool:
        return any(is_right(answer, each, task.choices) for each in self._case(task).answers)

    def unavailable(self, task: Task) -> str | None:
        size = sum(file.size for file in self._case(task).files.values())
        if self.sandbox != "virtual" or size <= VIRTUAL_BYTES:
            return None
        return f"Its files pass the {VIRTUAL_BYTES:,} bytes of the virtual sandbox. Use --sandbox bubblewrap."

    def fingerprint(self, task: Task) -> str | None:
        return self._case(task).fingerprint

    def label(self, task: Task) -> str:
        return self._case(task).answers[0]

    def system_prompt_for(self, task: Task) -> str:
        usual = self.system_prompt == _WITH_FILES
        return _WITHOUT if usual and not self._case(task).files else self.system_prompt

    def expert(self, task: Task) -> ExpertScript:
        """With files it must find the answer: a model that imitated a bare answer would learn to guess."""
        case, output = self._case(task), self.label(task)
        if case.files and not case.expert:
            raise NotImplementedError(f"The task {task.id} has files, and no `expert` commands.")
        for command in case.expert:
            output = yield ToolCall(name="shell", arguments=json.dumps({"command": command}))
        return output

    def _case(self, task: Task) -> Case:
        if task.id not in self._cases:
            raise InputError(f"The task {task.id!r} is not from {self._path}. Take it from `tasks`.")
        return self._cases[task.id]


def _group(case: Case) -> str | None:
    """Repeats of a task with files are known by its fingerprint."""
    return case.task.group or (None if case.files else likeness(case.task))
