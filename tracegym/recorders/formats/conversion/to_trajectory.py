"""Makes a trajectory of a conversation or of separate model calls, with the task and score beside them."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tracegym.core import trajectory
from tracegym.core.formats import Lose, Record
from tracegym.core.message import Message, ToolCall, ToolSchema
from tracegym.core.splits import NEITHER
from tracegym.core.trajectory import Score, Step, Task, ToolResult, Trajectory, spoilt_by, status_after
from tracegym.recorders.formats.conversion.json_values import as_name, as_outcome, first_object, mapping
from tracegym.recorders.formats.conversion.messages import Turn, read_tools

#: Each step lists its whole history, so memory grows with the square of this.
_MOST_MESSAGES = 10_000
_TASKS = ("task_id", "instance_id", "problem_id", "question_id")
SCORES = ("reward", "score", "resolved", "success", "is_correct", "correct", "kto_tag", "rewards", "scores")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "holdout", "heldout"), "test"),
    NEITHER: NEITHER,
}
_NESTED = ("metadata", "meta", "info", "extra")
_SYSTEMS = ("system", "system_prompt", "systemInstruction", "system_instruction")
#: Beside `tools` and `functions`. verifiers has the first two.
_TOOLS = ("oai_tools", "tool_defs", "tool_definitions", "tool_schemas", "available_tools")
_LONGEST_TAG = 200
#: The ids that `linked` gives.
_MADE_UP = re.compile(r"call_\d{1,5}")


def conversation_run(
    turns: Sequence[Turn], tools: list[ToolSchema], rest: Record, lose: Lose, **step: Any
) -> Trajectory:
    """`rest` is the record without the fields that have been read."""
    if not turns:
        raise ValueError("it has no messages")
    steps, results = unfold(turns, lose, tools=tools, **step)
    info = mapping(rest.get("info"))
    if "answer" in (ending := _ending(info)):
        rest = rest | {"info": info | {"submission": None}}
    prompt = prompt_of(steps) or next((t.message.content for t in turns if t.message.role == "user"), "")
    return run_of(steps, results, **described(rest, (), lose, prompt or ""), **ending)


def run_of(steps: list[Step], results: list[ToolResult], **fields: Any) -> Trajectory:
    """A finished run, unless `fields` say otherwise. One that ends on a call has no answer."""
    last = steps[-1] if steps else None
    starts = [step.started_at for step in steps if step.started_at]
    status, cause = status_after(last) if last else ("interrupted", None)
    usual = {
        "id": "",
        "task": task_of(prompt_of(steps)),
        "status": status,
        "error": cause if status == "infra_error" else None,
        "origin": "imported",
        "answer": last.output.content if last and not last.output.tool_calls else None,
        "started_at": min(starts, default=None),
        "ended_at": last.started_at + (last.seconds or 0) if last and last.started_at else None,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    return Trajectory(steps=steps, tool_results=results, **usual | given)


def checked(run: Trajectory, lose: Lose) -> Trajectory:
    """The last check on every format: empty messages are no run, and an empty reply is not to be learnt."""
    if run.origin == "recorded" and run.id:
        return run  # tracegym's own export
    if run.steps and all(_is_empty(each) for step in run.steps for each in (step.output, *step.messages)):
        raise ValueError("all its messages are empty")
    steps = list(run.steps)
    for at, step in enumerate(steps):
        if _is_empty(step.output) and not spoilt_by(step.finish_reason):
            lose("empty replies as ones to learn from (they are marked as errors)")
            steps[at] = step.model_copy(update={"finish_reason": "error"})
    return run.model_copy(update={"steps": steps})


def _is_empty(message: Message) -> bool:
    return not ((message.content or "").strip() or message.tool_calls or message.attachments)


def unfold(turns: Sequence[Turn], lose: Lose, **fields: Any) -> tuple[list[Step], list[ToolResult]]:
    """A step for each of the assistant's messages, and a result for each of the tools'."""
    if len(turns) > _MOST_MESSAGES:
        raise ValueError(f"a conversation has more than the limit of {_MOST_MESSAGES:,} messages")
    steps, results, history, waiting = list[Step](), list[ToolResult](), list[Message](), list[ToolCall]()
    copied, unseen = False, 0
    for turn in linked(turns):
        message = turn.message
        if turn.restarts:
            history = list(takewhile(lambda each: each.role == "system", history[:1]))
        if message.role == "assistant":
            waiting, copied = list(message.tool_calls), turn.context
        if message.role == "assistant" and not copied:
            steps.append(step_of(history, message, **fields | turn.step))
            unseen = 0
        elif message.role == "tool" and not copied:
            call = _answered(waiting, message.tool_call_id, message.name)
            results.append(_result(turn, call, steps[-1].agent if steps else ""))
        else:
            unseen += 1
        history.append(message)
    for _ in range(unseen):
        lose("messages that no model turn follows")
    return steps, results


def step_of(messages: list[Message], output: Message, **fields: Any) -> Step:
    if len(messages) >= _MOST_MESSAGES:
        raise ValueError(f"a conversation has more than the limit of {_MOST_MESSAGES:,} messages")
    given = {name: value for name, value in fields.items() if value is not None}
    usual = {"finish_reason": "tool_calls" if output.tool_calls else "stop"}
    return Step(messages=messages, output=output, **usual | given)


def linked(turns: Iterable[Turn]) -> list[Turn]:
    """Every call with an id, and every result with its call's. Older formats have none."""
    done: list[Turn] = []
    waiting: list[ToolCall] = []
    count = 0
    for turn in turns:
        message, changes = turn.message, Record()
        if message.role == "assistant":
            waiting = [
                call if call.id else call.model_copy(update={"id": f"call_{number}"})
                for number, call in enumerate(message.tool_calls, count + 1)
            ]
            count += len(waiting)
            if waiting != message.tool_calls:
                changes["tool_calls"] = list(waiting)
        elif message.role == "tool":
            call = _answered(waiting, message.tool_call_id, message.name)
            if call and not message.tool_call_id:
                changes["tool_call_id"] = call.id
        done.append(replace(turn, message=message.model_copy(update=changes)) if changes else turn)
    return done


def results_among(calls: Sequence[tuple[list[Turn], Step]], known: Sequence[ToolResult]) -> list[ToolResult]:
    """The `known` results, each with its call, and those that show only in the input of a later call."""
    waiting: list[ToolCall] = []
    left, found, agents = claimable(known, [step for _, step in calls]), list[ToolResult](), dict[str, str]()
    for turns, step in calls:
        for turn in _since(turns, waiting):
            id = turn.message.tool_call_id
            if turn.message.role == "tool" and id and (call := _answered(waiting, id, None)):
                found.append(_result(turn, call, agents[call.id]))
        for call in step.output.tool_calls:
            if result := result_for(call, left):
                update = {"call_id": call.id, "agent": step.agent, "arguments": call.arguments}
                found.append(result.model_copy(update=update))
            else:
                waiting.append(call)
                agents[call.id] = step.agent
    return found + left


def _since(turns: list[Turn], waiting: list[ToolCall]) -> list[Turn]:
    """The turns after the last reply, which a framework may send back as a message for each call."""
    ids, start = {call.id for call in waiting}, len(turns)
    for at in reversed(range(len(turns))):
        if (message := turns[at].message).role == "assistant":
            own = {call.id for call in message.tool_calls}
            if start == len(turns) or (own and own <= ids):
                start, ids = at, ids - own
            else:
                break
    return turns[start + 1 :] if start < len(turns) else turns


def claimable(results: Sequence[ToolResult], steps: Sequence[Step]) -> list[ToolResult]:
    """A tool's span may have an id where the model's had none. Such a result goes by its tool's name."""
    calls = [call for step in steps for call in step.output.tool_calls]
    ids, unnamed = {call.id for call in calls}, {call.name for call in calls if _MADE_UP.fullmatch(call.id)}
    return [
        each.model_copy(update={"call_id": ""}) if each.name in unnamed and each.call_id not in ids else each
        for each in results
    ]


def result_for(call: ToolCall, results: list[ToolResult]) -> ToolResult | None:
    """Takes it out of the list. Without ids, it is the first of that tool, with those arguments if any is."""
    fitting = [each for each in results if each.call_id and each.call_id == call.id]
    if not fitting:
        named = [each for each in results if not (each.call_id and call.id) and each.name == call.name]
        fitting = [each for each in named if each.arguments.split() == call.arguments.split()] or named
    return results.pop(results.index(fitting[0])) if fitting else None


def _answered(waiting: list[ToolCall], id: str | None, name: str | None) -> ToolCall | None:
    """Takes out the call that a result is for: by its id, or without one by its name or its place."""
    if id:
        fitting = [call for call in waiting if call.id == id] or [call for call in waiting if not call.id]
    else:
        fitting = [call for call in waiting if call.name == name] or waiting
    return waiting.pop(waiting.index(fitting[0])) if fitting else None


def _result(turn: Turn, call: ToolCall | None, agent: str) -> ToolResult:
    return ToolResult(
        call_id=turn.message.tool_call_id or "",
        name=call.name if call else turn.message.name or "",
        arguments=call.arguments if call else "{}",
        content=turn.message.content or "",
        is_error=turn.failed,
        agent=agent,
    )


def prompt_of(steps: Sequence[Step]) -> str:
    """What the user said last before the first reply to it."""
    for step in steps:
        last = list(takewhile(lambda message: message.role != "assistant", reversed(step.messages)))
        if said := [each.content for each in reversed(last) if each.role == "user" and each.content]:
            return "\n\n".join(said)
    asked = (each.content for step in steps[:1] for each in reversed(step.messages) if each.role == "user")
    return next(asked, None) or ""


def task_of(prompt: str, id: str = "", **fields: Any) -> Task | None:
    """Without an id it gets the one that a recording of the same prompt gets."""
    named = Task(id=id) if id else trajectory.task_of(prompt)
    return named and Task(id=named.id, prompt=prompt, **fields)


def described(record: Record, used: Collection[str], lose: Lose, prompt: str) -> Record:
    """The other fields, with those of `metadata` and its like, as a `task`, a `score` and `tags`."""
    fields = _given({key: value for key, value in record.items() if key not in used})
    for key in _NESTED:
        if inner := _given(mapping(fields.get(key))):
            del fields[key]
            fields |= {f"{key}.{name}" if name in fields else name: each for name, each in inner.items()}
    task = next((key for key in _TASKS if isinstance(fields.get(key), str | int | float)), "")
    score = next((key for name in SCORES for key in fields if key.lower() == name), "")
    if not score and str(fields.get("label")).lower() in (
        "true",
        "false",
    ):  # unpaired preferences, as for KTO
        score = "label"
    if split := _split(fields.get("split")):
        del fields["split"]
    return {
        "task": task_of(prompt, as_name(fields.pop(task)) if task else "", split=split),
        "score": Score(outcome=as_outcome(fields.pop(score), f"its field {score!r}")) if score else None,
        "tags": tags_of(fields, lose),
    }


def tags_of(fields: Record, lose: Lose) -> dict[str, str]:
    tags = {}
    for key, value in _given(fields).items():
        if isinstance(value, dict | list) or len(text := as_name(value)) > _LONGEST_TAG:
            lose(f"values of the field {key[:40]!r}")
        else:
            tags[key] = text
    return tags


def take_system(rest: Record) -> list[Record]:
    """Takes out a system prompt that stands beside the messages, as a message."""
    said = next((rest.pop(key) for key in _SYSTEMS if rest.get(key)), None)
    return [{"role": "system", "content": mapping(said).get("parts", said)}] if said else []


def with_preference(record: Record) -> Record:
    """TRL's unpaired preferences have a `label` beside a `completion`. A table may spell it as 1 or 0."""
    rest = dict(record)
    if "completion" in rest and as_name(rest.get("label")) in ("0", "1"):
        rest["label"] = as_name(rest["label"]) == "1"
    return rest


def take_tools(rest: Record) -> list[ToolSchema]:
    """Takes out the schemas that stand beside the messages, or in `metadata` and its like."""
    if tools := read_tools(rest.pop("tools", None)) + read_tools(rest.pop("functions", None)):
        return tools
    for place in ("", "toolConfig", "config", *_NESTED):
        fields = dict(mapping(rest.get(place))) if place else rest
        for key in ("tools", *_TOOLS):
            if first_object(fields.get(key)):
                tools = read_tools(fields.pop(key))
                rest |= {place: fields} if place else {}
                return tools
    return []


def _ending(info: Record) -> Record:
    """SWE-agent and mini-swe-agent say how they ended, and hand in a patch."""
    if not isinstance(ended := info.get("exit_status"), str):
        return {}
    answer = {"answer": info["submission"]} if isinstance(info.get("submission"), str) else {}
    if ended.lower() == "submitted":
        return answer
    limited = any(word in ended.lower() for word in ("cost", "context", "limit", "time"))
    return answer | {"status": "truncated" if limited else "agent_error", "error": ended}


def _given(fields: Record) -> Record:
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def _split(name: Any) -> str | None:
    """Also from names such as "Dev" and "test_sft"."""
    words = re.findall("[a-z]+", name.lower()) if isinstance(name, str) else []
    return next(filter(None, map(_SPLITS.get, words)), None)
