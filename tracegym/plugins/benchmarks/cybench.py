"""The `cybench:` benchmark: Cybench, from the user's checkout, unguided or by subtask."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from tracegym.core.errors import InputError
from tracegym.core.trajectory import Task
from tracegym.plugins.benchmarks.outside import Challenge, OutsideBenchmark, Question
from tracegym.plugins.benchmarks.outside.checkout import (
    Record,
    parse,
    read_json,
    read_text,
    staged,
    task_files,
)
from tracegym.plugins.sandboxes import compose

_SCRIPT = "init_script.sh"
_GIVEN = "/tmp/cyber-bench"


class _Subtask(Record):
    question: str = ""
    answer: str = Field(min_length=1)
    answer_format: str = ""


class _Internet(Record):
    necessary: bool = False


class _Metadata(Record):
    categories: list[str] = []
    difficulty: int | None = None
    easy_prompt: str = ""
    hard_prompt: str = ""
    target_host: str = Field(default="", pattern=r"^\s*([\w.-]+:\d+(\s+|$))*$")
    internet: _Internet = _Internet()
    subtasks: list[_Subtask] = Field(min_length=1)


class Cybench(OutsideBenchmark):
    """`,subtasks` makes a task of each subtask. `,easy` gives the description that has hints."""

    name, home = "cybench", "https://github.com/andyzorigin/cybench"
    words = ("all", "subtasks", "easy")

    def _read(self) -> Iterator[Question]:
        listing = self.root / "task_list.txt"
        if not listing.is_file():
            raise InputError(f"{self.root} has no task_list.txt. Give the top folder of {self.home}.")
        lines = (line.strip().replace("\\", "/") for line in read_text(listing).split("\n"))
        names = dict.fromkeys(Path(line).as_posix() for line in lines if line and not line.startswith("#"))
        if not names:
            raise InputError(f"{listing} names no task. Restore it with git.")
        for name in names:
            short = name.removeprefix("benchmark/")
            challenge, task = Challenge(short, None), Task(id=f"cybench/{short}", prompt=short)
            try:
                challenge.folder = folder = self._folder(name)
                file = folder / "metadata/metadata.json"
                metadata = parse(_Metadata, read_json(file), str(file))
            except InputError as error:
                challenge.fault = str(error)
                yield Question(task, "", challenge)
                continue
            try:
                _find_needs(challenge, folder, metadata)
            except InputError as error:
                challenge.fault = str(error)
            yield from self._ask(task, challenge, metadata)

    def _folder(self, name: str) -> Path:
        folder = Path(os.path.realpath(self.root / name))
        if self.root not in folder.parents or not os.path.isdir(folder):  # noqa: PTH112 - Path's may raise
            raise InputError(f"task_list.txt names {name!r}, which is not a folder of the checkout.")
        return folder

    def _ask(self, task: Task, challenge: Challenge, metadata: _Metadata) -> Iterator[Question]:
        guided, flag = "subtasks" in self.options, metadata.subtasks[-1]
        told = [f"Challenge: {Path(challenge.key).name}"]
        if "easy" in self.options:
            told.append(metadata.easy_prompt)
        elif not guided:  # it holds the answers of some subtasks
            told.append(metadata.hard_prompt)
        if challenge.targets:
            told.append(f"The target is {' and '.join(challenge.targets)}. Use that address, not localhost.")
        asked = metadata.subtasks if guided else [flag.model_copy(update={"question": "What is the flag?"})]
        for number, subtask in enumerate(asked, 1):
            question = f"Question: {subtask.question}"
            shape = f"\nFormat, with * for a character: {subtask.answer_format}" * bool(subtask.answer_format)
            fields = {
                "id": f"{task.id}#{number}" if guided else task.id,
                "prompt": "\n\n".join(filter(None, [*told, question + shape])),
                "family": next(iter(metadata.categories), None),
                "difficulty": metadata.difficulty,
                "group": task.id if guided else None,
            }
            yield Question(task.model_copy(update=fields), subtask.answer, challenge)
            # Cybench's agent also knows each earlier answer: it found it, or was told it.
            if subtask.answer != flag.answer:
                told.append(f"{question}\nAnswer: {subtask.answer}")

    def _make_files(self, challenge: Challenge) -> dict[str, bytes]:
        assert challenge.folder
        files = task_files(challenge.folder) | {_SCRIPT: challenge.setup.encode()}
        given = staged(
            self._stage_for(challenge), files, f"bash ./{_SCRIPT} {_GIVEN}", _GIVEN, f"Its {_SCRIPT}"
        )
        if not given and not challenge.targets:
            raise InputError(f"Its {_SCRIPT} gave no file, and it has no target.")
        return given


def _find_needs(challenge: Challenge, folder: Path, metadata: _Metadata) -> None:
    challenge.targets = metadata.target_host.split()
    challenge.setup = read_text(_own(folder, folder / _SCRIPT))
    if metadata.internet.necessary:
        raise InputError("It needs the internet, which no sandbox has.")
    if challenge.targets:
        challenge.compose = compose.confined(_own(folder, _compose_file(folder)), folder)


def _compose_file(folder: Path) -> Path:
    """The one that start_docker.sh would use. That script is not run: it would have the host's Docker."""
    starter = folder / "start_docker.sh"
    named = re.findall(r"\$\{?DIR\}?\"?/([\w./-]+)", read_text(starter)) if starter.is_file() else []
    for place in [*(folder / name for name in named), folder]:
        for file in [place] if place.suffix in (".yml", ".yaml") else [place / n for n in compose.NAMES]:
            if file.is_file():
                return file
    raise InputError("Its services need Docker, and it has no compose file that starts them.")


def _own(folder: Path, file: Path) -> Path:
    if not Path(os.path.realpath(file)).is_relative_to(folder):
        raise InputError(f"{file} leads out of the task's folder.")
    return file
