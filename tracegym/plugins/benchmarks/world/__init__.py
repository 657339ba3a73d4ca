"""world: a made-up world from a YAML manifest, with its values drawn anew for each task."""

import hashlib
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from tracegym.core.benchmark import Benchmark, Environment, ExpertScript
from tracegym.core.errors import InputError
from tracegym.core.trajectory import SPLITS, Task
from tracegym.plugins.benchmarks.world.blueprint import Blueprint
from tracegym.plugins.benchmarks.world.manifest import Manifest
from tracegym.plugins.benchmarks.world.solution import solve
from tracegym.plugins.benchmarks.world.templates import ANY_FLAG
from tracegym.plugins.benchmarks.world.tools import open_world

SHIPPED = Path(__file__).parent / "shipped"
#: A split ends after this many draws in a row that gave no new world.
_PATIENCE = 200


def shipped_worlds() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


class World(Benchmark):
    """`world:FILE`, or `world:NAME` for a shipped one."""

    sandbox: str = "virtual"

    def __init__(self, manifest: str | os.PathLike[str]) -> None:
        self._blueprint = Blueprint(_located(os.fspath(manifest)))
        self.name, self.manifest = self._blueprint.name, self._blueprint.manifest
        asks = self.manifest.answer.replace(" ", "") == "{{flag}}"
        asks |= self.manifest.answer == self.manifest.ground_truth_flag
        # A `flag` of another kind, such as a word, could be guessed.
        self._wants_flag = asks and self.manifest.values.get("flag", "flag") == "flag"
        self.system_prompt = (
            f"Use the tools. Reply with the {'flag' if self._wants_flag else 'answer alone'}."
        )
        if type(self) is World and not self.manifest.solution:
            self.__class__ = WorldWithNoSolution

    def tasks(self, split: str, seed: int) -> Iterator[Task]:
        if split not in SPLITS:
            raise InputError(f"A world has no split {split!r}. Choose from {', '.join(SPLITS)}.")
        seen, last = set[int](), 0
        for number in count():
            values = self._blueprint.values(split, seed, number)
            if (identity := self._blueprint.identity(values)) not in seen:
                seen.add(identity)
                told, last = self._blueprint.told(values), number
                yield Task(
                    id=f"{self.name}/{split}/{seed}/{number}",
                    prompt=told.prompt.strip() or told.description.strip() or "Find the flag.",
                    family=self.name,
                    difficulty=self.manifest.difficulty,
                    split=split,
                )
            elif number - last > _PATIENCE:
                return

    def world(self, task: Task) -> Manifest:
        """The manifest with this task's values in it."""
        return self._blueprint.world(self._values(task))

    def system_prompt_for(self, task: Task) -> str:
        return self._blueprint.told(self._values(task)).system_prompt or self.system_prompt

    def open(self, task: Task) -> Environment:
        return open_world(self.world(task), self.sandbox)

    def verify(self, task: Task, environment: Environment, answer: str) -> bool:
        """A flag may be in a sentence with no other. Any other answer could be guessed, so must be alone."""
        right = self.world(task).answer
        if self._wants_flag:
            return right in answer and not ANY_FLAG.search(answer.replace(right, " "))
        return _bare(answer) == _bare(right)

    def label(self, task: Task) -> str:
        return self.world(task).answer

    def fingerprint(self, task: Task) -> str:
        return hashlib.sha256(self.world(task).model_dump_json().encode()).hexdigest()[:16]

    def check_expert(self) -> None:
        if not self.manifest.solution:
            raise self._blueprint.fault(("solution",), "the expert needs one. Add it, or use another model.")

    def expert(self, task: Task) -> ExpertScript:
        self.check_expert()
        return solve(self.manifest, task.prompt)

    def _values(self, task: Task) -> dict[str, str]:
        parts = re.fullmatch(rf"{re.escape(self.name)}/(\w+)/(-?[0-9]+)/([0-9]+)", task.id)
        if parts is None:
            raise InputError(f"The task {task.id} is not one of the world {self.name}.")
        return self._blueprint.values(parts[1], int(parts[2]), int(parts[3]))


class WorldWithNoSolution(World):
    """Whether a benchmark has an expert is read from its class, before any slow work."""

    expert = Benchmark.expert


def _located(given: str) -> str | Path:
    if not re.fullmatch(r"[\w-]{0,200}", given) or Path(given).is_file():
        return given
    if given not in (names := shipped_worlds()):
        raise InputError(f"There is no world {given!r}. Give a manifest file, or one of {', '.join(names)}.")
    return SHIPPED / f"{given}.yaml"


def _bare(text: str) -> str:
    return " ".join(text.split()).strip(" `*\"'").removesuffix(".").strip(" `*\"'").casefold()
