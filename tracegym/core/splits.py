"""Which split a recorded run is in. The `store:` benchmark and SFT both ask here."""

import hashlib
import json
import unicodedata
from collections.abc import Iterable

from tracegym.core.task import Task
from tracegym.core.trajectory import Trajectory

HELD_OUT = ("validation", "test")


def content_hash(task: Task) -> str:
    """A name for exactly what the task asks."""
    return _digest(json.dumps([task.prompt, task.input], sort_keys=True, default=str))


def likeness(task: Task) -> str:
    """Equal for tasks that ask the same, apart from letter case and spacing.

    Every store's split rests on this and on `_by_hash`: changing either would move test tasks into training.
    """
    given = "" if task.input is None else json.dumps(task.input, sort_keys=True, default=str)
    words = unicodedata.normalize("NFC", f"{task.prompt} {given}").casefold().split()
    return _digest(" ".join(words) if words else f"id {task.id}")


def is_rollout(run: Trajectory) -> bool:
    """Whether the run measured or trained a model, and so says nothing of the original one."""
    if run.task is None or run.task.split is None:
        return False
    return run.task.recorded_in is not None or run.tags.get("stage") in ("eval", "rollout", "validation")


class Splits:
    """A task's split is the one it came with, else that of an earlier repeat, else a hash of its content."""

    def __init__(self, runs: Iterable[Trajectory] = ()) -> None:
        self._by_id: dict[str, str] = {}
        self._by_content: dict[str, str] = {}
        self._reserved: set[str] = set()
        for run in runs:
            self.add(run)

    def add(self, run: Trajectory) -> None:
        """Give the runs oldest first."""
        if (task := run.task) is None or is_rollout(run):
            return
        if not task.text and run.status != "done":
            return  # its content is written when it ends, and must be what decides
        split, content = self.of(task), likeness(task)
        self._by_id.setdefault(task.id, split)
        self._by_content.setdefault(content, split)
        if task.split in HELD_OUT:
            self._reserved.add(content)

    def of(self, task: Task) -> str:
        if split := task.split or self._by_id.get(task.id):
            return split
        content = likeness(task)
        return self._by_content.get(content) or _by_hash(content)

    def straddles(self, task: Task) -> bool:
        """Whether the task has the id of one split and the content of another. It is then used in neither."""
        if task.split:
            return False
        split, content = self.of(task), likeness(task)
        return self._by_content.get(content, split) != split or (
            split == "train" and content in self._reserved
        )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _by_hash(content: str) -> str:
    tenth = int(content, 16) % 10
    return "train" if tenth < 7 else "validation" if tenth < 8 else "test"
