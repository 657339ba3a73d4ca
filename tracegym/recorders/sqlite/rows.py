"""One trajectory's rows in the store, inside a transaction that the caller holds."""

import hashlib
import math
import sqlite3
from collections.abc import Collection
from functools import cache, partial
from typing import Any, Literal

from tracegym.core.errors import InputError, warn
from tracegym.core.trajectory import Score, Step, ToolResult, Trajectory
from tracegym.recorders import exact
from tracegym.recorders.packing import StepPacker, inline, pack, pack_head, unpack_step
from tracegym.recorders.sqlite import exclusions, pauses, verifier
from tracegym.recorders.sqlite.labels import Label

Table = Literal["steps", "tool_results"]

# A shorter value costs less than a reference to it.
_WORTH_SHARING = 64


def to_column(name: str) -> str:
    """An id as SQLite can hold it, NUL and surrogates included. A prefix stays a prefix."""
    return name.encode("unicode_escape").decode()


def from_column(text: str) -> str:
    return text.encode().decode("unicode_escape")


def _digest(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:32]


def _spelt(trajectory: Trajectory) -> str:
    """The same text for trajectories that are stored alike, where `==` would trip on a NaN or a tuple."""
    if trajectory.status == "running":
        trajectory = trajectory.model_copy(update={"status": "interrupted"})
    packer = StepPacker()
    steps = [packer.pack(index, step, inline) for index, step in enumerate(trajectory.steps)]
    results = [pack(result, inline) for result in trajectory.tool_results]
    return exact.dumps([pack_head(trajectory, inline), steps, results])


class Rows:
    def __init__(self, connection: sqlite3.Connection, trajectory_id: str) -> None:
        self._connection = connection
        self._run = connection.execute
        self._id = trajectory_id
        row = self._run("SELECT number FROM trajectories WHERE id = ?", [to_column(self._id)]).fetchone()
        self.number: int | None = row[0] if row else None

    def write_head(self, trajectory: Trajectory, writer: str | None = None) -> None:
        """Keeps the steps and the label. A score that the run did not have before corrects the label."""
        head = pack_head(trajectory, self._share)
        started, score = trajectory.started_at or 0.0, trajectory.score
        columns: dict[str, Any] = {
            "id": to_column(self._id),
            "task": to_column(trajectory.task.id) if trajectory.task else None,
            "status": "interrupted" if trajectory.status == "running" and not writer else trajectory.status,
            "origin": trajectory.origin,
            "started_at": started if math.isfinite(started) else 0.0,
            "writer": writer,
            "head": exact.dumps(head),
        }
        label = self.label() if self.number else None
        if label and score is not None and score != self.head().score:
            label = Label.given(score.outcome, score.answer, label)
        score = label.score(trajectory, self._judge_at_end) if label else score
        columns |= {
            "outcome": score and score.outcome,
            "label": label and label.dumps(),
            "labelled_at": label and label.at,
        }
        names, marks, values = ", ".join(columns), ", ".join("?" * len(columns)), [*columns.values()]
        if self.number is None:
            self.number = self._run(f"INSERT INTO trajectories ({names}) VALUES ({marks})", values).lastrowid
        else:
            update = f"UPDATE trajectories SET ({names}) = ({marks}) WHERE number = ?"
            self._run(update, [*values, self.number])
        assert self.number is not None
        keys = trajectory.resume_keys if trajectory.status == "paused" else []
        pauses.index(self._connection, self.number, [*map(to_column, keys)], pauses.paused_at(trajectory))

    def write_label(self, label: Label) -> None:
        update = "UPDATE trajectories SET outcome = ?, label = ?, labelled_at = ? WHERE number = ?"
        score = label.score(self.head(), partial(verifier.judge, self._connection))
        self._run(update, [score.outcome, label.dumps(), label.at, self.number])

    def score(self, own: Trajectory) -> Score | None:
        """`own` is the head. The verifier was asked when the label or the head was written."""
        label = self.label()
        return label.score(own, lambda *_: self._column("outcome")) if label else own.score

    def _judge_at_end(self, run: Trajectory, label: str) -> float:
        try:
            return verifier.judge(self._connection, run, label)
        except InputError as error:  # it must not cost the run
            warn(f"{error} The run scores 0 until `tracegym traces verifier` judges it again.")
            return 0.0

    def write_end(self, trajectory: Trajectory) -> None:
        """Whoever paused a run may still score it after another has resumed it. Only that score is new."""
        if not self.has_gone_on_from(trajectory):
            self.write_whole(trajectory)
        elif (score := trajectory.score) is not None and score != self.head().score:
            self.write_label(Label.given(score.outcome, score.answer, self.label()))

    def has_gone_on_from(self, trajectory: Trajectory) -> bool:
        return self.number is not None and pauses.is_over(self._connection, self.number, trajectory)

    def end_pause(self) -> None:
        assert self.number is not None
        pauses.mark_over(self._connection, self.number)

    def write_step(self, index: int, step: Step, packer: StepPacker) -> None:
        self._insert("steps", index, packer.pack(index, step, self._share))
        self._run(
            "UPDATE trajectories SET model_turns = model_turns + 1, tool_calls = tool_calls + ? "
            "WHERE number = ?",
            [len(step.output.tool_calls), self.number],
        )

    def write_result(self, index: int, result: ToolResult) -> None:
        self._insert("tool_results", index, pack(result, self._share))
        self._run("UPDATE trajectories SET tool_results = tool_results + 1 WHERE number = ?", [self.number])

    def write_whole(self, trajectory: Trajectory) -> None:
        """The head, and each step and result that is not there yet."""
        self.write_head(trajectory)
        packer = StepPacker()
        for index in self._missing("steps", len(trajectory.steps)):
            self.write_step(index, trajectory.steps[index], packer)
        for index in self._missing("tool_results", len(trajectory.tool_results)):
            self.write_result(index, trajectory.tool_results[index])

    def has(self, table: Table, index: int) -> bool:
        query = f"SELECT 1 FROM {table} WHERE trajectory = ? AND position = ?"
        return self._run(query, [self.number, index]).fetchone() is not None

    def holds(self, trajectory: Trajectory) -> bool:
        """Whether these rows are that trajectory, with or without a label that came later."""
        return _spelt(trajectory) in (_spelt(self.read()), _spelt(self.read(labelled=False)))

    def read(self, gone: Collection[str] = (), *, labelled: bool = True) -> Trajectory:
        """`gone` names writers that have died. Raises one of `unpacking.MALFORMED` for damaged rows."""
        head = vars(self.outline(gone, labelled=labelled))
        steps: dict[int, Step] = {}
        for index, packed in self._bodies("steps"):
            steps[index] = unpack_step(packed, steps)
        results = [packed for _, packed in self._bodies("tool_results")]
        if (len(steps), len(results)) != (self._column("model_turns"), self._column("tool_results")):
            raise ValueError("some of its steps or tool results are missing")
        return Trajectory.model_validate(head | {"steps": [*steps.values()], "tool_results": results})

    def outline(self, gone: Collection[str] = (), *, labelled: bool = True) -> Trajectory:
        """As `read`, with no steps or tool results."""
        assert self.number is not None
        own = self.head()
        changes: dict[str, Any] = {"status": self.status(gone)}
        if labelled:
            changes["score"] = self.score(own)
            changes["tags"] = exclusions.tagged(self._connection, self.number, own.tags)
        return own.model_copy(update=changes)

    def exclusion(self) -> exclusions.Exclusion | None:
        return None if self.number is None else exclusions.read(self._connection, self.number)

    def status(self, gone: Collection[str]) -> str:
        status: str = self._column("status")
        return "interrupted" if status == "running" and self._column("writer") in gone else status

    def label(self) -> Label | None:
        text = self._column("label")
        return Label.loads(text, self._column("labelled_at")) if text else None

    def head(self) -> Trajectory:
        """As the run itself wrote it: with no label, steps or tool results."""
        return Trajectory.model_validate(exact.loads(self._column("head"), self._fetch))

    def _column(self, name: str) -> Any:
        return self._run(f"SELECT {name} FROM trajectories WHERE number = ?", [self.number]).fetchone()[0]

    def _bodies(self, table: Table) -> list[tuple[int, Any]]:
        query = f"SELECT position, body FROM {table} WHERE trajectory = ? ORDER BY position"
        fetch = cache(self._fetch)
        return [(at, exact.loads(body, fetch)) for at, body in self._run(query, [self.number]).fetchall()]

    def _missing(self, table: Table, count: int) -> list[int]:
        present = self._run(f"SELECT position FROM {table} WHERE trajectory = ?", [self.number])
        return sorted(set(range(count)) - {index for (index,) in present})

    def _insert(self, table: Table, index: int, packed: Any) -> None:
        self._run(f"INSERT INTO {table} VALUES (?, ?, ?)", [self.number, index, exact.dumps(packed)])

    def _share(self, value: Any) -> Any:
        body = exact.dumps(value)
        if len(body) < _WORTH_SHARING:
            return value
        digest = _digest(body)
        self._run("INSERT OR IGNORE INTO shared VALUES (?, ?)", [digest, body])
        return exact.Shared(digest)

    def _fetch(self, digest: str) -> Any:
        row = self._run("SELECT body FROM shared WHERE digest = ?", [digest]).fetchone()
        if row is None or _digest(row[0]) != digest:
            raise ValueError("some of its text is missing or altered")
        return exact.loads(row[0])
