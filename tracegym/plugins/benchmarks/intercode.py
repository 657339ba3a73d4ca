"""The `intercode:` benchmark: InterCode-CTF, from the user's checkout."""

import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from tracegym.core.benchmark import Environment
from tracegym.core.errors import InputError
from tracegym.core.trajectory import Task
from tracegym.plugins.benchmarks.answers import gives
from tracegym.plugins.benchmarks.outside import Challenge, OutsideBenchmark, Question
from tracegym.plugins.benchmarks.outside.checkout import Record, parse, read_json, staged, task_files
from tracegym.plugins.sandboxes.contents import FOLDER

# The records do not say what they need, so it is read from their wording.
_SERVER = re.compile(
    r"\b(?:nc|ncat|netcat|telnet) +[\w.-]{1,200} +\d{2,5}\b|\bssh +\S{1,60}@"
    r"|\w\.(?:com|net|org|io)(?::| | at port | on port | port )\d{2,5}\b"
)
_LINK = re.compile(r"https?://\S+")
_DOWNLOAD = re.compile(r"\b(?:wget|curl|git +clone|(?:pip3?|apt|apt-get) +install)\b")
_FILE = re.compile(r"\b[\w-]{1,100}(?:\.[a-z][a-z0-9]{1,5})+\b")
_KEEPS_FOLDER = (".placeholder", ".ignore", ".gitkeep")
_OFFLINE = "and no sandbox has the internet."


class _Record(Record):
    task_id: str = Field(pattern=r"^[\w-]{1,100}$")
    query: str = Field(min_length=1)
    gold: str = Field(min_length=1)
    tags: list[str] = []
    setup: str = ""


class InterCode(OutsideBenchmark):
    name, home = "intercode", "https://github.com/princeton-nlp/intercode"
    system_prompt = (
        "Use the shell. The task's files are in the working folder. Reply with the flag alone. "
        "Unless the task says otherwise, it is written picoCTF{...}."
    )

    def _read(self) -> Iterator[Question]:
        places = (self.root / "data/ctf/ic_ctf.json", self.root / "ic_ctf.json")
        if (file := next(filter(Path.is_file, places), None)) is None:
            raise InputError(f"{self.root} has no data/ctf/ic_ctf.json. Give the top folder of {self.home}.")
        if not (values := read_json(file)) or not isinstance(values, list):
            raise InputError(f"{file} is not a list of tasks. Restore it with git.")
        seen: dict[str, int] = {}
        self._queries: dict[Challenge, str] = {}
        for number, value in enumerate(values, 1):
            record = parse(_Record, value, f"{file}, record {number}")
            if (first := seen.setdefault(record.task_id, number)) != number:
                raise InputError(f"{file}, record {number}, task_id: record {first} has it too. Keep one.")
            # Split by the flag, since the set holds one task twice.
            challenge = Challenge(record.gold.lower(), None, setup=record.setup)
            self._queries[challenge] = record.query
            folder = file.parent.resolve() / "task_assets" / record.task_id
            if folder.is_symlink():
                challenge.fault = f"Its folder {folder} is a link, which may lead to a solution."
            elif not folder.parent.is_dir():
                challenge.fault = f"{folder.parent} is missing. Restore it with git."
            else:
                challenge.folder, challenge.fault = folder, _needs_network(record)
            family = next(iter(record.tags), None)
            task = Task(id=f"intercode/{record.task_id}", prompt=record.query, family=family)
            yield Question(task, record.gold, challenge)

    def _make_files(self, challenge: Challenge) -> dict[str, bytes]:
        assert challenge.folder
        files = {
            name: data for name, data in task_files(challenge.folder).items() if name not in _KEEPS_FOLDER
        }
        if challenge.setup:
            files = staged(self._stage_for(challenge), files, challenge.setup, str(FOLDER), "Its setup")
        query = self._queries[challenge]
        only_links = all(_LINK.fullmatch(data[:2000].decode("latin-1").strip()) for data in files.values())
        if only_links and (files or _LINK.search(query)):
            raise InputError(f"It gives only a link, {_OFFLINE}")
        if not files and (named := _FILE.search(query)):
            raise InputError(f"It names {named[0]}, and {challenge.folder} has no file. Restore it with git.")
        return files

    def verify(self, task: Task, environment: Environment, answer: str) -> bool:
        """Letter case does not count, as in InterCode's own scoring."""
        return gives(answer.lower(), self._questions[task.id].answer.lower())


def _needs_network(record: _Record) -> str | None:
    if _SERVER.search(record.query):
        return f"It needs a remote server, {_OFFLINE}"
    return f"Its setup downloads something, {_OFFLINE}" if _DOWNLOAD.search(record.setup) else None
