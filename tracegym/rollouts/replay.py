"""Answers tool calls from the results of a recorded run."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tracegym.core.message import canonical, parsed
from tracegym.core.trajectory import ToolResult


class Replay:
    """Repeats of one call get its recorded results in order, and then the last again."""

    def __init__(self, results: Iterable[ToolResult]) -> None:
        # The others hold tracegym's own refusals, which no tool ever gave.
        self._results = [each for each in results if each.source in ("live", "recorded")]
        self._given: Counter[int] = Counter()
        self._lock = threading.Lock()

    def answer(self, name: str, arguments: Any, schema: Mapping[str, Any]) -> ToolResult | None:
        wanted = canonical(arguments, schema)
        found = [
            at
            for at, each in enumerate(self._results)
            if each.name == name and canonical(parsed(each.arguments), schema) == wanted
        ]
        if not found:
            return None
        with self._lock:
            self._given[found[0]] += 1
            return self._results[found[min(self._given[found[0]], len(found)) - 1]]
