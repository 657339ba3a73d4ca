"""Puts the calls that a framework never saw back into the history that it sends."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from tracegym.core.message import Message


@dataclass(frozen=True)
class _Reply:
    #: The history that was answered, and what the framework was given for it.
    before: list[Hashable]
    delivered: Message
    #: Whole turns that came first, with their errors.
    earlier: Sequence[Message]
    #: What the model wrote, and the error for each call that was taken out of it, by position.
    written: Message
    errors: Mapping[int, Message]


class Withheld:
    """Call ids repeat and histories are trimmed, so a reply is known by the messages that led up to it."""

    def __init__(self) -> None:
        self._replies: list[_Reply] = []
        self._lock = threading.Lock()

    def note(
        self,
        history: Sequence[Message],
        delivered: Message,
        earlier: Sequence[Message],
        written: Message,
        errors: Mapping[int, Message],
    ) -> None:
        """Every reply is noted, so that a whole one is never taken for one that lost a call."""
        with self._lock:
            self._replies.append(_Reply(_outline(history), delivered, earlier, written, errors))

    def restore(self, history: Sequence[Message]) -> list[Message]:
        with self._lock:
            replies = self._replies[::-1]
        if not any(reply.earlier or reply.errors for reply in replies):
            return list(history)
        whole, at = list[Message](), 0
        while at < len(history):
            message = history[at]
            reply = _reply_of(message, history[:at], replies) if message.role == "assistant" else None
            at += 1
            if reply is None:
                whole.append(message)
                continue
            calls = list(message.tool_calls)
            results = list(takewhile(lambda each: each.role == "tool", history[at:]))
            at += len(results)
            for position, error in sorted(reply.errors.items()):
                calls.insert(position, reply.written.tool_calls[position])
                results.insert(position, error)
            whole += [*reply.earlier, message.model_copy(update={"tool_calls": calls}), *results]
        return whole


def _reply_of(message: Message, history: Sequence[Message], replies: Sequence[_Reply]) -> _Reply | None:
    before = _outline(history)[::-1]

    def likeness(reply: _Reply) -> tuple[int, bool]:
        pairs = zip(before, reversed(reply.before), strict=False)
        ids = [[call.id for call in each.tool_calls[:1]] for each in (message, reply.delivered)]
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return shared, bool(message.tool_calls) and ids[0] == ids[1]

    best = max(
        (each for each in replies if _key(each.delivered) == _key(message)), key=likeness, default=None
    )
    return best if best and any(likeness(best)) else None


def _outline(history: Sequence[Message]) -> list[Hashable]:
    return [_key(message) for message in history if message.role != "system"]


def _key(message: Message) -> Hashable:
    """What no framework changes. They write arguments anew, and some keep only the first call."""
    if message.tool_calls:
        return "call", message.tool_calls[0].name
    return message.role, (message.content or "").strip()
