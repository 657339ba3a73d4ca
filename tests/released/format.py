"""One record for each run, with its tools and its turns."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

import tracegym
from tracegym.core.formats import Lose, Record

MARK = "old-format"


class Run(BaseModel):
    """The record. pydantic's errors are ValueErrors, which is how `read` reports a bad one."""

    format: str = MARK
    tools: list[dict[str, Any]] = []
    turns: list[tracegym.Message]
    score: float | None = None


class OldFormat:
    """tracegym sees to files, encodings, line numbers and duplicates. Keep only `write` to export alone."""

    def detect(self, record: Record) -> bool:
        """Also asked about the records of other formats, so it must never raise."""
        return record.get("format") == MARK

    def read(self, record: Record, lose: Lose) -> Iterator[tracegym.Trajectory]:
        run = Run.model_validate(record)
        steps = [
            tracegym.Step(messages=run.turns[:at], tools=run.tools, output=turn)
            for at, turn in enumerate(run.turns)
            if turn.role == "assistant"
        ]
        if not steps:
            raise ValueError("it has no turn of the assistant")
        calls = {call.id: call for step in steps for call in step.output.tool_calls}
        results = [
            tracegym.ToolResult(
                call_id=call.id, name=call.name, arguments=call.arguments, content=turn.content or ""
            )
            for turn in run.turns
            if (call := calls.get(turn.tool_call_id))
        ]
        answered = not steps[-1].output.tool_calls
        yield tracegym.Trajectory(
            id="",  # made from the content, so that importing a file twice adds nothing
            origin="imported",
            status="done" if answered else "truncated",
            steps=steps,
            tool_results=results,
            answer=steps[-1].output.content if answered else None,
            score=None if run.score is None else tracegym.Score(outcome=run.score),
        )

    def write(self, trajectory: tracegym.Trajectory, lose: Lose) -> Iterator[Record]:
        """`lose` counts what the format has no place for, so that the user is told."""
        if not trajectory.steps:
            lose("runs with no model call")
            return
        last = trajectory.steps[-1]
        turns = [*last.messages, last.output]
        for step in trajectory.steps:
            if step.output not in turns:
                lose("replies that are not in the last history")
        score = trajectory.score.outcome if trajectory.score else None
        yield Run(tools=last.tools, turns=turns, score=score).model_dump(mode="json")
