"""A run's folder: what it was begun with, how far it has got, and who has it."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError, warn
from tracegym.core.noun import Noun, Settings
from tracegym.core.system import locks
from tracegym.core.system.files import make_folder, owner_only, write_whole
from tracegym.pipeline.destinations import check_folder
from tracegym.pipeline.recipe.settings import SECTIONS, Recipe
from tracegym.pipeline.resuming import FREE

FILE = "run.json"
_VERSION = 2
#: Under version 1, these held for a `grpo` section that left them out.
_GRPO_DEFAULTS_1 = {"rewards": {"composite": None}, "curriculum": "adaptive", "validation_tasks": 32}


class _State(Noun):
    version: int = _VERSION
    #: The recipe's top keys under "", and each section from the time that it was first used.
    settings: dict[str, dict[str, Any]] = {}
    seconds: dict[str, float] = {}
    finished: list[str] = []
    #: The hashes of the tasks, code, traces and starting model at the last sitting.
    inputs: dict[str, str] = {}
    warnings: list[str] = []


class RunFolder:
    def __init__(self, path: Path, recipe: Recipe, usual_turns: int) -> None:
        self.path, self._state, self._since = path, _read(path / FILE), time.monotonic()
        dumped = json.loads(json.dumps(recipe.model_dump(), default=str))
        self._settings = {name: dumped.pop(name) or {} for name in SECTIONS}
        self._settings[""] = dumped | recipe.redaction | {"training stages": [*recipe.trainings]}
        for section in self._settings.values():
            if "max_turns" in section:
                section["max_turns"] = section["max_turns"] or usual_turns
        if self._state.version == 1 and self.is_finished("grpo") and recipe.grpo:
            used = self._state.settings.get("grpo", {})
            for key in _GRPO_DEFAULTS_1.keys() - recipe.grpo.model_fields_set:
                if used.get(key) == _GRPO_DEFAULTS_1[key]:  # the default has changed, and not the recipe
                    self._settings["grpo"][key] = used[key]
        if self.is_finished("swap"):  # the next round may differ in all but its model and store
            fixed = self._state.settings.pop("", {})
            self._state.settings.clear()
            self._state.settings[""] = {key: fixed[key] for key in ("model", "benchmark") if key in fixed}
        # With another timeout `collect` would begin again: it would pay for its traces twice, and store both.
        collecting = "collect" in self._state.settings and not self.is_finished("collect")
        for name, stored in self._state.settings.items():
            free = {*FREE, "log", "description", "calibrate"} | (
                set() if collecting and name in ("", "collect") else {"timeout"}
            )
            # A key that a later release added is not in `before`, and is a change only if the recipe sets it.
            now, before = self._settings[name], _defaults_of_given(recipe.sections.get(name)) | stored
            changed = [key for key in before if key not in free and before[key] != now.get(key)]
            for key in changed:
                raise InputError(
                    f"The run in {path} was begun with {f'{name}.{key}'.lstrip('.')} = {before[key]!r}, "
                    f"and it is now {now.get(key)!r}. Change it back to resume, or choose another --out."
                )

    @property
    def seconds(self) -> dict[str, float]:
        """Over all sittings. What a kill cut off since the last step is not in it."""
        return self._state.seconds

    def begin(self, section: str) -> None:
        """From now on, the section may not change."""
        self._state.settings.update({name: self._settings[name] for name in ("", section)})
        self._write()

    def release(self, section: str) -> None:
        """Its stage has failed, and the remedy may be to change it."""
        self._state.settings.pop(section, None)
        self._write()

    @property
    def warnings(self) -> list[str]:
        """Of all sittings."""
        return self._state.warnings

    def warn(self, message: str) -> None:
        warn(message)
        if message not in self._state.warnings:
            self._state.warnings.append(message)

    def compare(self, measured_with: dict[str, str], trained_on: dict[str, str]) -> None:
        """Warn of hashes that differ from the last sitting's, and drop the evaluations they outdate."""
        state, hashes = self._state, trained_on | measured_with
        moved = any(
            state.inputs.get(name, now) != now for name, now in hashes.items() if name.endswith("split")
        )
        if moved and state.version == 1 and (self.path / "report.json").exists():
            raise InputError(
                f"The run in {self.path} was finished by an earlier release, and its tasks are split in "
                "another way now. Its results are kept as they are. To train anew, choose another --out."
            )
        for name, now in hashes.items():
            if state.inputs.get(name, now) != now:
                again = name in measured_with
                if state.settings.keys() - {"", "eval"}:
                    self.warn(
                        f"{name} changed after training began. What was trained is kept"
                        f"{', and each model is measured again' * again}. "
                        "To train anew, choose another --out."
                    )
                if again:
                    state.finished[:] = [each for each in state.finished if each in SECTIONS]
            state.inputs[name] = now
        self._write()

    def is_finished(self, name: str) -> bool:
        return name in self._state.finished

    def finish(self, name: str) -> None:
        if not self.is_finished(name):
            self._state.finished.append(name)
            self._write()

    def reopen(self) -> None:
        """Every stage is to run again, on newer data."""
        self._state.finished.clear()
        self._state.warnings.clear()
        self._write()

    def charge(self, stage: str | None) -> None:
        """Count the time since the last call toward a stage."""
        before, self._since = self._since, time.monotonic()
        if stage is not None:
            self._state.seconds[stage] = self._state.seconds.get(stage, 0.0) + self._since - before
            self._write()

    def _write(self) -> None:
        write_whole(self.path / FILE, json.dumps(self._state.model_dump(), indent=2) + "\n")


@contextmanager
def open_folder(path: Path, recipe: Recipe, usual_turns: int = Benchmark.max_turns) -> Iterator[RunFolder]:
    ours = (path / FILE).exists()
    written = ("sft", "dagger", "checkpoint", "report.json", "report.html", "traces.db", "evaluations")
    check_folder(path, () if ours else (*written, "candidate", "previous"))
    make_folder(path)
    if locks.is_locked(path / ".lock"):
        raise InputError(f"Another process is running in {path}. Let it end, or choose another --out.")
    with open(path / ".lock", "a", opener=owner_only) as lock:
        locks.lock(lock.fileno())
        yield RunFolder(path, recipe, usual_turns)


def finished_in(path: Path) -> list[str]:
    return _read(path / FILE).finished


def can_go_on(path: Path, recipe: Recipe) -> bool:
    """Whether the folder has a run of this recipe that has begun, and is neither over nor running."""
    try:
        RunFolder(path, recipe, Benchmark.max_turns)
        return (path / FILE).exists() and not (
            (path / "report.json").exists() or locks.is_locked(path / ".lock")
        )
    except (InputError, OSError):
        return False


def _defaults_of_given(section: Settings | None) -> dict[str, Any]:
    if section is None:
        return {}
    return {key: type(section).model_fields[key].default for key in section.model_fields_set}


def _read(path: Path) -> _State:
    if not path.exists():
        return _State()
    try:
        state = _State.model_validate(json.loads(path.read_bytes()))
        if state.version <= _VERSION and state.settings.keys() <= {"", *SECTIONS}:
            return state
    except (OSError, ValueError, RecursionError):
        pass
    raise InputError(
        f"Cannot resume from {path}. Upgrade tracegym if a newer one wrote it, or choose another --out."
    )
