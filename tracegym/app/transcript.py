"""A trajectory as people read it: each message once, under the name of whoever sent it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tracegym.core.errors import printable
from tracegym.core.message import Message
from tracegym.core.trajectory import Step, ToolResult, Trajectory
from tracegym.evaluation.agreement import agree
from tracegym.recorders.serialization import diff

_MARGIN = 11
_NOT_LIVE = {
    "recorded": "the tool did not run; this is its result from an earlier run",
    "unrecorded": "the tool did not run, and no earlier run has a result for this call",
    "blocked": "the call was stopped before it reached the tool",
}


class Entry(NamedTuple):
    #: A message's role, or reasoning, call, tool error, source, tools, history, agent, teacher or reward.
    #: A remark has none.
    kind: str
    text: str


def passages(trajectory: Trajectory) -> list[list[Entry]]:
    """For each step, what was new in its input and then its reply. Last come results that no step saw."""
    return list(_Conversation(trajectory).entries())


def transcript(trajectory: Trajectory) -> str:
    """For a terminal: the passages, then how the run ended. Escape codes are spelt out."""
    body = (_entry(*entry) for passage in passages(trajectory) for entry in passage)
    return printable("\n".join([*_head(trajectory), *body, *_end(trajectory)]))


def _entry(label: str, text: str) -> str:
    """Later lines are indented, so that no text can pass for an entry of its own."""
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    return (
        f"{label:<{_MARGIN}}" + ("\n" + " " * _MARGIN).join(lines) if text else f"{label:<{_MARGIN}}(empty)"
    )


def _head(trajectory: Trajectory) -> Iterator[str]:
    yield _entry("trajectory", trajectory.id)
    if task := trajectory.task:
        yield _entry("task", task.id if trajectory.steps or not task.text else f"{task.id}\n{task.text}")
    if trajectory.tags:
        yield _entry("tags", ", ".join(f"{name}={value}" for name, value in trajectory.tags.items()))


def _end(trajectory: Trajectory) -> Iterator[str]:
    last = trajectory.steps[-1].output.content if trajectory.steps else None
    if trajectory.answer not in (None, last):
        yield _entry("answer", trajectory.answer or "")
    yield _entry("status", trajectory.status + (f": {trajectory.error}" if trajectory.error else ""))
    if (score := trajectory.score) is None:
        yield _entry("score", "not scored")
        return
    parts = [f"{name} {value:g}" for name, value in score.components.items()]
    parts += [f"{name} absent: {reason}" for name, reason in score.absent.items()]
    yield _entry("score", f"{score.outcome:g}" + (f" ({', '.join(parts)})" if parts else ""))
    if score.answer is not None:
        yield _entry("expected", score.answer)


def _source(result: ToolResult | None) -> Iterator[Entry]:
    if result and result.source != "live":
        yield Entry("source", f"{result.source}: {_NOT_LIVE[result.source]}")


def _gist(message: Message) -> tuple[Any, ...]:
    """What survives a framework's echo of a message: it drops reasoning and writes arguments anew."""
    calls = [(call.name, _parsed(call.arguments)) for call in message.tool_calls]
    return (message.role, (message.content or "").strip(), message.tool_call_id, calls, message.attachments)


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return {}  # as frameworks that cannot parse them echo them


class _Conversation:
    def __init__(self, trajectory: Trajectory) -> None:
        self._steps, self._rewards = trajectory.steps, trajectory.step_rewards
        self._unshown = list(trajectory.tool_results)
        self._histories: dict[str, list[tuple[Any, ...]]] = {}
        self._tools: dict[str, list[str]] = {}
        # By object: steps share their messages, and a long run would otherwise parse each of them many times.
        self._gists: dict[int, tuple[Any, ...]] = {}

    def entries(self) -> Iterator[list[Entry]]:
        several = len({step.agent for step in self._steps}) > 1
        for index, step in enumerate(self._steps):
            changed = several and (index == 0 or step.agent != self._steps[index - 1].agent)
            yield [*[Entry("agent", step.agent or "(no name)")] * changed, *self._given(step)]
            cut_off = step.finish_reason == "length"
            reply = [*self._message(step.output), *[Entry("", "(cut off at the token limit)")] * cut_off]
            if step.second and not agree(step.output, step.second.output, step.tools):
                reply += [Entry("teacher", each.text) for each in self._message(step.second.output)]
            yield [
                *reply,
                *(Entry("reward", f"{each:g}") for each in self._rewards[index : index + 1] if each),
            ]
        # No later step saw these: the run ended first, or the framework passed them on in other words.
        unseen = []
        for result in self._unshown:
            unseen.append(
                Entry("tool error" if result.is_error else "tool", f"{result.name}: {result.content}")
            )
            unseen += _source(result)
        yield unseen

    def _given(self, step: Step) -> Iterator[Entry]:
        names = [_tool_name(tool) for tool in step.tools]
        if names != self._tools.get(step.agent, []):
            yield Entry("tools", ", ".join(names) or "(none)")
        self._tools[step.agent] = names
        for message in step.messages:
            if id(message) not in self._gists:
                self._gists[id(message)] = _gist(message)
        old, new = self._histories.get(step.agent, []), [self._gists[id(each)] for each in step.messages]
        found = diff(old, new, 1, as_read=True)
        if dropped := len(old) - sum(stop - start for copied, start, stop in found if copied):
            yield Entry("history", f"rewritten: {dropped} of {len(old)} earlier messages dropped or changed")
        for copied, start, stop in found:
            for message in [] if copied else step.messages[start:stop]:
                yield from self._message(message)
        self._histories[step.agent] = [*new, _gist(step.output)]

    def _message(self, message: Message) -> Iterator[Entry]:
        if message.reasoning:
            yield Entry("reasoning", message.reasoning)
        result = self._take_result(message) if message.role == "tool" else None
        text = [message.content] if message.content else []
        text += [f"[{part.get('type', 'attachment')}]" for part in message.attachments]
        if text or not message.tool_calls:
            yield Entry("tool error" if result and result.is_error else message.role, "\n".join(text))
        yield from _source(result)
        for call in message.tool_calls:
            yield Entry("call", f"{call.name} {call.arguments}")

    def _take_result(self, message: Message) -> ToolResult | None:
        for index, result in enumerate(self._unshown):
            if (
                result.call_id == message.tool_call_id
                if result.call_id
                else result.content == message.content
            ):
                return self._unshown.pop(index)
        return None


def _tool_name(tool: dict[str, Any]) -> str:
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name") or tool.get("type"))
