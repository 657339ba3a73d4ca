"""Claude Code's session logs. A session is a run, with those of its sub-agents whose logs are given too."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tracegym.core.formats import Lose, Piece, Record
from tracegym.core.trajectory import Trajectory
from tracegym.recorders.formats.conversion.calls import Call
from tracegym.recorders.formats.conversion.dialects import is_dataset_row, role_of
from tracegym.recorders.formats.conversion.json_values import as_text, as_time, digest, mapping
from tracegym.recorders.formats.conversion.messages import Turn, read_turn
from tracegym.recorders.formats.conversion.to_trajectory import (
    linked,
    results_among,
    run_of,
    step_of,
)

#: Lines that name no session, by their type and a field that they have.
_UNNAMED = {
    "summary": "leafUuid",
    "file-history-snapshot": "snapshot",
    "started": "agentId",
    "result": "agentId",
}
_KEPT = {"type", "subtype", "uuid", "parentUuid", "isSidechain", "agentId", "timestamp", "message"}
#: A logged call may have a `type` and a `sessionId` too.
_FOREIGN = {"messages", "request", "request_body", "body", "input", "inputs", "kwargs", "prompt"}


@dataclass
class _Node:
    """A prompt, or a reply with its tools' results. The log has a line for each block of those."""

    parent: "_Node | None"
    line: Record
    #: A reply's blocks, and what the latest line says of it.
    reply: Record | None = None
    heard: list[Turn] = field(default_factory=list)


class ClaudeCode:
    random_ids = True

    def detect(self, record: Record) -> bool:
        sort = record.get("type")
        named = record.keys() & {"sessionId", "parentUuid"} and not record.keys() & _FOREIGN
        ours = isinstance(sort, str) and (named or _UNNAMED.get(sort, "") in record)
        return bool(ours) and not is_dataset_row(record)

    def read(self, record: Record, lose: Lose) -> Iterator[Piece]:
        if not isinstance(record.get("type"), str):
            raise ValueError("it has no `type`, as a line of a Claude Code log has")
        line = {key: record[key] for key in record if key in _KEPT}
        if (role := role_of(record) or role_of(mapping(record.get("message")))) in ("user", "assistant"):
            line["type"] = role
            if not isinstance(record.get("message"), dict):
                raise ValueError("it has no `message`")
            if record.get("isApiErrorMessage") or record["message"].get("model") == "<synthetic>":
                lose("replies that Claude Code wrote itself, such as errors")
                del line["message"]
        elif (queued := mapping(record.get("attachment"))).get("type") == "queued_command":
            line |= {"type": "user", "message": {"role": "user", "content": queued.get("prompt")}}
        else:
            line.pop("message", None)
            if queued:
                lose("reminders and other context that Claude Code attached")
        if "uuid" in line or "message" in line:
            session = as_text(record.get("sessionId"))
            yield Piece(session, line | {"session": session}, within=None if session else "file")

    def join(self, pieces: list[Record], lose: Lose) -> Iterator[Trajectory]:
        nodes = _tree(pieces, lose)
        said = {id(node): read_turn(node.reply, lose) for node in nodes if node.reply}
        calls = []
        for node in (each for each in nodes if each.reply):
            path, above = [], node.parent
            while above:
                path.append(said.get(id(above), []) + above.heard)
                above = above.parent
            *turns, reply = linked([turn for each in reversed(path) for turn in each] + said[id(node)])
            fields = reply.step | {
                "agent": _agent(node.line),
                "started_at": as_time(node.line.get("timestamp")),
            }
            calls.append(Call(turns, step_of([turn.message for turn in turns], reply.message, **fields)))
        if not calls:
            lose("sessions with no model turn")
            return
        known = [
            result
            for node, call in zip((each for each in nodes if each.reply), calls, strict=True)
            for result in results_among([([], call.step), (node.heard, call.step)], [])
        ]
        steps = sorted((call.step for call in calls), key=lambda step: step.started_at or 0)
        main = run_of([step for step in steps if not step.agent] or steps, [])
        run = run_of(steps, known, id=pieces[0]["session"] or digest(nodes[0].line))
        yield run.model_copy(
            update={name: getattr(main, name) for name in ("task", "answer", "status", "error")}
        )


def _agent(line: Record) -> str:
    return as_text(line.get("agentId")) or "subagent" if line.get("isSidechain") else ""


def _tree(lines: list[Record], lose: Lose) -> list[_Node]:
    """Each line names the one before it. A rewind branches, and a compaction or a sub-agent is a new root."""
    nodes, by_line, replies = list[_Node](), dict[str, _Node | None](), dict[str, _Node]()
    callers, latest = dict[str, _Node](), dict[str, _Node | None]()
    for line in lines:
        if (uuid := line.get("uuid")) and uuid in by_line:
            continue  # a resumed session repeats it
        agent, message, before = _agent(line), mapping(line.get("message")), line.get("parentUuid", "")
        fresh = before is None or line.get("subtype") == "compact_boundary"
        node = None if fresh else by_line.get(before, latest.get(agent))
        if message and line["type"] == "assistant":
            content = message.get("content") or []
            blocks = content if isinstance(content, list) else [content]
            if known := replies.get(as_text(message.get("id"))):
                node, blocks = known, [*mapping(known.reply)["content"], *blocks]
            else:
                nodes.append(node := _Node(node, line))
            node.reply = message | {"role": "assistant", "content": blocks}
            replies |= {as_text(message["id"]): node} if message.get("id") else {}
            callers |= {as_text(each.get("id")): node for each in blocks if isinstance(each, dict)}
        elif message:
            heard = read_turn({"role": "user"} | message, lose)
            # The results of parallel calls each hang from their own call, yet the model saw them all.
            if caller := callers.get(heard[0].message.tool_call_id or "-"):
                node = caller
            else:
                nodes.append(node := _Node(node, line))
            node.heard += heard
        latest[agent] = node
        by_line |= {uuid: node} if uuid else {}
    return nodes
