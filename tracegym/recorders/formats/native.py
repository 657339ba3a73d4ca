"""tracegym's own form: the events of a JSONL trace. It also reads what `traces show --json` prints."""

import json
from collections.abc import Iterator
from typing import Any

from tracegym.core.formats import Lose, Piece, Record
from tracegym.core.trajectory import Step, Trajectory
from tracegym.recorders import tagged_json
from tracegym.recorders.events import VERSION, Event, TrajectoryBuilder, event_of
from tracegym.recorders.serialization import StepPacker, inline, pack, pack_head, unpack_step


def _event(record: Record) -> Event:
    if isinstance(version := record.get("tracegym"), int) and version > VERSION:
        raise ValueError(f"it has format version {version}, and this tracegym knows up to {VERSION}")
    return event_of(tagged_json.loads(json.dumps(record)))


class Native:
    keeps_tags = True

    def detect(self, record: Record) -> bool:
        return record.keys() >= {"tracegym", "event"} or record.keys() >= {"origin", "steps", "tool_results"}

    def read(self, record: Record, lose: Lose) -> Iterator[Trajectory | Piece]:
        yield Trajectory.model_validate(record) if "steps" in record else Piece(_event(record).id, record)

    def join(self, pieces: list[Record], lose: Lose) -> Iterator[Trajectory]:
        events = [_event(piece) for piece in pieces]
        run = TrajectoryBuilder(Trajectory(id=events[0].id, status="interrupted"))
        for event in events:
            run.take(0, event)
        if any(missing := run.drop_orphans()):
            raise ValueError(f"its run lacks {missing[0]} of its steps and {missing[1]} of its tool results")
        steps: dict[int, Step] = {}
        for index, (_, packed) in sorted(run.steps.items()):
            steps[index] = unpack_step(packed, steps)
        results = [result for _, result in sorted(run.results.items())]
        yield run.head.model_copy(update={"steps": [*steps.values()], "tool_results": results})

    def write(self, trajectory: Trajectory, lose: Lose) -> Iterator[Record]:
        def line(event: str, data: Record, **more: Any) -> Record:
            whole = {"tracegym": VERSION, "event": event, "id": trajectory.id, **more, "data": data}
            tagged: Record = json.loads(tagged_json.dumps(whole))
            return tagged

        unknown_yet = dict.fromkeys(("answer", "error", "score", "ended_at")) | {"status": "running"}
        yield line("start", pack_head(trajectory.model_copy(update=unknown_yet), inline))
        packer = StepPacker()
        for index, step in enumerate(trajectory.steps):
            yield line("step", packer.pack(index, step, inline), index=index)
        for index, result in enumerate(trajectory.tool_results):
            yield line("tool_result", pack(result, inline), index=index)
        counts = [len(trajectory.steps), len(trajectory.tool_results)]
        yield line("end", pack_head(trajectory, inline), counts=counts)
