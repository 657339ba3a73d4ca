"""Chooses the stored runs that SFT imitates."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from tracegym.core.checkpoint import FILE, Checkpoint
from tracegym.core.errors import spelt_out
from tracegym.core.settings import SFTSettings
from tracegym.core.splits import Splits
from tracegym.core.stored import RECORDED_MODEL
from tracegym.core.trajectory import CORRECTED, Trajectory
from tracegym.core.verifiers import Matcher

_MOST_LISTED = 20
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Student:
    """Tells the steps of the model in training, of its base and of any checkpoint from a teacher's.

    A folder is recorded as it was typed, so it is looked for from here and from the store's folder.
    """

    def __init__(self, name: str = "", beside: Path = Path()) -> None:
        self._names, self._beside = {name}, beside
        self._folder = _real(name) if name else None
        if self._folder and (self._folder / FILE).is_file():
            self._names.add(Checkpoint.read(self._folder).base_model)
        self.made = cache(self._made)

    def _made(self, model: str) -> bool:
        model = model.removeprefix("tracegym/")  # as `load` names a model to its framework
        if not (name := model.removeprefix("hf:")) or not name.isprintable():
            return False
        if name in self._names:
            return True
        folders = [each for each in (_real(name), _real(self._beside / name)) if os.path.isdir(each)]  # noqa: PTH112
        if folders:
            return folders[0] == self._folder or (folders[0] / FILE).is_file()
        # A folder that is not on this machine was most likely a deployed checkpoint.
        unknown = name != model and not _HUB_ID.fullmatch(name)
        return unknown or str(self._folder).endswith(os.sep + name)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 - Path's raises on ~nobody


class Selection:
    """Made from all of a store's runs, oldest first, since a repeat takes the split of the run before it.

    `verified` says that the store has a verifier of the user's, whose word is final.
    """

    def __init__(
        self,
        runs: Iterable[Trajectory],
        settings: SFTSettings,
        student: Student | None = None,
        *,
        verified: bool = False,
    ) -> None:
        self._student = student or Student()
        self._settings, self._splits, self._period = settings, Splits(), settings.period
        labelled = []
        for run in runs:
            self._splits.add(run)
            if label := _late_label(run):
                labelled.append((run.answer, label))
        self._matcher = None if verified else Matcher.learn(labelled)

    def why_not(self, run: Trajectory) -> str | None:
        """None for a run to train on."""
        settings, (since, until) = self._settings, self._period
        if self._splits.left_out(run):
            return "marked as left out of training"
        if run.task and run.task.split and run.task.split != "train":  # also "dev", "val" or "Test"
            return f"from the {spelt_out(run.task.split)} split"
        if settings.hold_out and (held_out := self._held_out(run)):
            return f"{held_out} (see --no-hold-out)"
        if not all(run.tags.get(name) in values for name, values in settings.tags.items()):
            return "with other tags (see --tag)"
        if (settings.since or settings.until) and not (run.started_at and since <= run.started_at < until):
            return "from another time (see --since and --until)"
        if run.tags.get("stage") == CORRECTED:  # the teacher's replies are learnt, however the student did
            return None
        if run.status != "done":
            return f"with the status {run.status}"
        if run.score is None and settings.scored_only:
            return "not scored (see --scored-only)"
        if run.score and run.score.outcome < settings.min_score:
            return f"scored below {settings.min_score:g} (see --min-score)"
        if settings.min_score > 0 and self._contradicts_label(run):
            return "whose answer is another choice than its label"
        if not run.steps:
            return "with no model call"
        if run.task and run.task.recorded_in and run.steps[0].model == RECORDED_MODEL:
            return "from --model recorded, which only repeats an answer"
        steps = [step for step in run.steps if not settings.agent or step.agent in settings.agent]
        if not steps:
            return "of other agents (see --agent)"
        if run.score is None and any(self._student.made(step.model) for step in steps):
            return "by the student or another checkpoint, and not scored (see `traces label`)"
        return None

    def fault(self, runs: Iterable[Trajectory]) -> str | None:
        """If no run is chosen, or an agent or tag that was asked for is in none: that, and what is there."""
        settings, reasons, times, found = self._settings, Counter[str](), list[float](), False
        agents, tags = set[str](), set[str]()
        for run in runs:
            agents |= {step.agent for step in run.steps}
            tags |= {f"{name}={value}" for name, value in run.tags.items()}
            times += [run.started_at] if run.started_at else []
            if reason := self.why_not(run):
                reasons[reason] += 1
            else:
                found = True
            if found and agents >= set(settings.agent) and tags >= set(settings.tag):
                return None
        if not (found or reasons):
            return (
                "has nothing to train on. It is empty. Add runs with `tracegym collect` or `tracegym.record`."
            )
        there = f"Its agents: {_listed(agents)}. Its tags: {_listed(tags)}."
        if missing := set(settings.agent) - agents:
            return f"has no step by the agent {_listed(missing)}. {there}"
        if missing := set(settings.tag) - tags:
            return f"has no run with the tag {_listed(missing)}. {there}"
        counts = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
        span = f" Its runs began from {_date(min(times))} to {_date(max(times))}." if times else ""
        return f"has nothing to train on. Left out: {counts}. {there}{span} Add runs, or select more of them."

    def _contradicts_label(self, run: Trajectory) -> bool:
        """A JSONL trace, or a store of schema 4, has scores that any field of an answer could earn."""
        if self._matcher is None or not (label := _late_label(run)):
            return False
        said = self._matcher.chosen(run.answer)
        return said is not None and not self._matcher.matches(run.answer, label)

    def _held_out(self, run: Trajectory) -> str | None:
        if run.task is None:
            return None
        if (split := self._splits.of(run.task)) != "train":
            return f"held out for the {spelt_out(split)} split"
        return "with the id or content of a held-out task" if self._splits.straddles(run.task) else None


def _late_label(run: Trajectory) -> str | None:
    """None for a run of a benchmark, whose own verifier scored it."""
    return run.score.answer if run.score and not (run.task and run.task.split) else None


def _listed(names: set[str]) -> str:
    shown = ", ".join(f"'{spelt_out(name)}'" for name in sorted(names)[:_MOST_LISTED]) or "none"
    return shown + (f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else "")


def _date(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
    except (ValueError, OverflowError, OSError):
        return f"{seconds:g} s after 1970"
