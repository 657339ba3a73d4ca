"""From records to tasks, each with an id and a split that do not depend on its place in the file."""

import hashlib
import json
from dataclasses import dataclass, replace

from tracegym.core.errors import warn
from tracegym.core.splits import by_hash, content_hash, hash_of_group, likeness
from tracegym.core.trajectory import SPLITS, Task
from tracegym.plugins.benchmarks.tasks.files import File, Folder
from tracegym.plugins.benchmarks.tasks.records import (
    Record,
    answers_of,
    difficulty_of,
    split_of,
    text_of,
    texts_of,
)


@dataclass(frozen=True)
class Case:
    """A task, and what stays with the benchmark."""

    task: Task
    answers: list[str]
    files: dict[str, File]
    fingerprint: str | None
    #: Shell commands, of which the last prints the answer.
    expert: list[str]

    @property
    def content(self) -> Task:
        """A stand-in with all that the agent is given, for hashing."""
        return Task(id="", prompt=self.task.prompt, input=self.fingerprint)


def cases_of(records: list[Record], folder: Folder, usual_split: str | None) -> list[Case]:
    """A task with no split takes that of one like it, else the usual one, else a hash of its content."""
    kept: dict[str, tuple[Case, Record]] = {}
    ids: dict[str, Record] = {}
    repeats = []
    for record in records:
        case = _case(record, folder)
        first, earlier = kept.setdefault(content := content_hash(case.content), (case, record))
        if earlier is not record:
            _refuse_conflict(case, record, first, earlier)
            repeats.append(
                record.fault("prompt", f"it repeats the task of {earlier.place}, and is left out.")
            )
            if case.task.split:
                kept[content] = _in_split(first, case.task.split), earlier
        elif (rival := ids.setdefault(case.task.id, record)) is not record:
            raise record.fault("id", f"{case.task.id[:60]!r} is also the id of {rival.place}. Change one.")
    if repeats:
        warn(str(repeats[0]) + f" So are {len(repeats) - 1} more repeats." * (len(repeats) > 1))
    cases = [case for case, _ in kept.values()]
    names, given = _names_of_sets(cases), dict[str, str]()
    for name, case in zip(names, cases, strict=True):
        if case.task.split:  # where they disagree, the rest is held out
            given[name] = max(case.task.split, given.get(name, "train"), key=SPLITS.index)
    return [
        _in_split(case, case.task.split or given.get(name) or usual_split or by_hash(name))
        for name, case in zip(names, cases, strict=True)
    ]


def _names_of_sets(cases: list[Case]) -> list[str]:
    """One hash for all the tasks that are joined by being repeats or of one group: a group's, if any."""
    contents = [likeness(case.task, case.fingerprint) for case in cases]
    above: dict[str, str] = {}

    def top(name: str) -> str:
        while name in above:
            name = above[name]
        return name

    for content, case in zip(contents, cases, strict=True):
        if case.task.group:
            group = top(hash_of_group(case.task.group))
            low, high = sorted((group, top(above.setdefault(content, group))))
            if low != high:
                above[high] = low
    return [top(content) for content in contents]


def _in_split(case: Case, split: str) -> Case:
    return replace(case, task=case.task.model_copy(update={"split": split}))


def _refuse_conflict(case: Case, record: Record, first: Case, earlier: Record) -> None:
    same = f"the task of {earlier.place} has the same prompt and files, and"
    if set(case.answers) != set(first.answers):
        raise record.fault("answer", f"{same} another answer. Remove one, or list both under `answers`.")
    if first.task.split and case.task.split not in (None, first.task.split):
        raise record.fault("split", f"{same} is in the {first.task.split} split. Remove one.")


def _case(record: Record, folder: Folder) -> Case:
    if not (prompt := text_of(record, "prompt")):
        raise record.fault("prompt", "it is missing.")
    answers, files = answers_of(record), folder.files_of(record)
    if answers.choices:
        prompt += "\n\nChoices:" + "".join(f"\n- {choice}" for choice in answers.choices)
    listing = json.dumps({name: file.sha256 for name, file in files.items()})
    fingerprint = hashlib.sha256(listing.encode()).hexdigest()[:16] if files else None
    if (expert := texts_of(record, "expert", "\n")) and not files:
        raise record.fault("expert", "a task with no files has no shell. Give `files`, or remove `expert`.")
    task = Task(
        id=text_of(record, "id") or content_hash(Task(id="", prompt=prompt, input=fingerprint)),
        prompt=prompt,
        choices=answers.choices,
        difficulty=difficulty_of(record),
        family=text_of(record, "family"),
        group=text_of(record, "group"),
        split=split_of(record, text_of(record, "split")),
    )
    return Case(task, answers.right, files, fingerprint, expert)
