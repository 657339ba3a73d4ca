"""The tool calls of an episode that have no result yet."""

import json
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tracegym.core.message import Message, ToolCall
from tracegym.core.replay import parsed


@dataclass(frozen=True, eq=False)
class Asked:
    call: ToolCall
    role: str = ""


class Unanswered:
    """A sub-agent takes its turns while its caller's calls still wait, so no turn clears another's."""

    def __init__(self) -> None:
        self._asked: list[Asked] = []
        self._lock = threading.Lock()

    def add(self, calls: Iterable[ToolCall], role: str) -> None:
        """Newest turn first: a call that its framework dropped must not take a later one's result."""
        with self._lock:
            self._asked[:0] = [Asked(call, role) for call in calls]

    def waits_for(self, name: str) -> bool:
        with self._lock:
            return any(each.call.name == name for each in self._asked)

    def take(self, call: ToolCall) -> Asked:
        with self._lock:
            return self._remove([each for each in self._asked if each.call is call]) or Asked(call)

    def claim(self, name: str, arguments: Any, call_id: str | None = None) -> Asked:
        """The model's call that a tool is now running: not every framework tells a tool its call's id."""
        with self._lock:
            named = [each for each in self._asked if each.call.name == name]
            alike = [each for each in named if parsed(each.call.arguments) == arguments]
            if found := self._remove([each for each in alike if each.call.id == call_id] or alike):
                return found
            # The app changed the arguments on the way, and the result belongs to the new ones.
            edited = self._remove([each for each in named if each.call.id == call_id])
        text = json.dumps(arguments, ensure_ascii=False, default=str)
        return Asked(ToolCall(id=call_id or "", name=name, arguments=text), edited.role if edited else "")

    def answered_in(self, history: Sequence[Message], names: Collection[str]) -> Iterator[tuple[Asked, str]]:
        """The calls to these tools that the history's last turn answers, each with its result."""
        last = max((at for at, message in enumerate(history) if message.tool_calls), default=None)
        if last is None:
            return
        results = takewhile(lambda message: message.role == "tool", history[last + 1 :])
        told = {message.tool_call_id: message.content or "" for message in results}
        for call in history[last].tool_calls:
            if call.name in names and call.id in told:
                with self._lock:
                    same = [
                        each for each in self._asked if (each.call.id, each.call.name) == (call.id, call.name)
                    ]
                    found = self._remove(same)
                if found:
                    yield found, told[call.id]

    def _remove(self, candidates: Sequence[Asked]) -> Asked | None:
        if not candidates:
            return None
        self._asked.remove(candidates[0])
        return candidates[0]
