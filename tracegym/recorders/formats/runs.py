"""Makes a trajectory of a conversation, or of separate model calls."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tracegym.core import trajectory
from tracegym.core.formats import Lose, Record
from tracegym.core.message import Message, ToolCall
from tracegym.core.trajectory import Step, Task, ToolResult, Trajectory
from tracegym.recorders.formats.messages import Turn

#: Each step lists its whole history, so memory grows with the square of this.
MOST_MESSAGES = 10_000


def answered(waiting: list[ToolCall], id: str | None, name: str | None) -> ToolCall | None:
    """Takes out the call that a result is for: by its id, or without one by its name or its place."""
    if id:
        fitting = [call for call in waiting if call.id == id] or [call for call in waiting if not call.id]
    else:
        fitting = [call for call in waiting if call.name == name] or waiting
    return waiting.pop(waiting.index(fitting[0])) if fitting else None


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
            call = answered(waiting, message.tool_call_id, message.name)
            if call and not message.tool_call_id:
                changes["tool_call_id"] = call.id
        done.append(replace(turn, message=message.model_copy(update=changes)) if changes else turn)
    return done


def _result(turn: Turn, call: ToolCall | None, agent: str) -> ToolResult:
    return ToolResult(
        call_id=turn.message.tool_call_id or "",
        name=call.name if call else turn.message.name or "",
        arguments=call.arguments if call else "{}",
        content=turn.message.content or "",
        is_error=turn.failed,
        agent=agent,
    )


def step_of(messages: list[Message], output: Message, **fields: Any) -> Step:
    if len(messages) >= MOST_MESSAGES:
        raise ValueError(f"a conversation has more than the limit of {MOST_MESSAGES:,} messages")
    given = {name: value for name, value in fields.items() if value is not None}
    usual = {"finish_reason": "tool_calls" if output.tool_calls else "stop"}
    return Step(messages=messages, output=output, **usual | given)


def unfold(turns: Sequence[Turn], lose: Lose, **fields: Any) -> tuple[list[Step], list[ToolResult]]:
    """A step for each of the assistant's messages, and a result for each of the tools'."""
    if len(turns) > MOST_MESSAGES:
        raise ValueError(f"a conversation has more than the limit of {MOST_MESSAGES:,} messages")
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
            call = answered(waiting, message.tool_call_id, message.name)
            results.append(_result(turn, call, steps[-1].agent if steps else ""))
        else:
            unseen += 1
        history.append(message)
    for _ in range(unseen):
        lose("messages that no model turn follows")
    return steps, results


def results_among(calls: Sequence[tuple[list[Turn], Step]], known: Sequence[ToolResult]) -> list[ToolResult]:
    """The `known` results, each with its call, and those that show only in the input of a later call."""
    waiting: list[ToolCall] = []
    left, found, agents = list(known), list[ToolResult](), dict[str, str]()
    for turns, step in calls:
        last = list(takewhile(lambda turn: turn.message.role != "assistant", reversed(turns)))
        for turn in reversed(last):
            id = turn.message.tool_call_id
            if turn.message.role == "tool" and id and (call := answered(waiting, id, None)):
                found.append(_result(turn, call, agents[call.id]))
        for call in step.output.tool_calls:
            if result := result_for(call, left):
                update = {"call_id": call.id, "agent": step.agent, "arguments": call.arguments}
                found.append(result.model_copy(update=update))
            else:
                waiting.append(call)
                agents[call.id] = step.agent
    return found + left


def result_for(call: ToolCall, results: list[ToolResult]) -> ToolResult | None:
    """Takes it out of the list. Without ids, it is the first of that tool, with those arguments if any is."""
    fitting = [each for each in results if each.call_id and each.call_id == call.id]
    if not fitting:
        named = [each for each in results if not (each.call_id and call.id) and each.name == call.name]
        fitting = [each for each in named if each.arguments.split() == call.arguments.split()] or named
    return results.pop(results.index(fitting[0])) if fitting else None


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


def run_of(steps: list[Step], results: list[ToolResult], **fields: Any) -> Trajectory:
    """A finished run, unless `fields` say otherwise. One that ends on a call has no answer."""
    last = steps[-1] if steps else None
    starts = [step.started_at for step in steps if step.started_at]
    usual = {
        "id": "",
        "task": task_of(prompt_of(steps)),
        "status": "interrupted" if not last else "truncated" if last.finish_reason == "length" else "done",
        "origin": "imported",
        "answer": last.output.content if last and not last.output.tool_calls else None,
        "started_at": min(starts, default=None),
        "ended_at": last.started_at + (last.seconds or 0) if last and last.started_at else None,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    return Trajectory(steps=steps, tool_results=results, **usual | given)
