"""What is known of trajectories without reading their steps, and the checks on a request for them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

from tracegym.core.errors import InputError
from tracegym.core.noun import Noun
from tracegym.core.trajectory import Origin, Status


class Summary(Noun):
    """One line of a listing."""

    id: str
    #: The task's id.
    task: str | None
    status: Status
    origin: Origin
    started_at: float | None
    model_turns: int
    tool_calls: int
    tool_results: int
    #: None means not scored.
    outcome: float | None


class Stats(Noun):
    trajectories: int = 0
    model_turns: int = 0
    #: Calls that models asked for, which can be more than those that gave a result.
    tool_calls: int = 0
    tool_results: int = 0
    scored: int = 0
    solved: int = 0
    #: How many trajectories have each status that occurs.
    statuses: dict[str, int] = {}


def add_up(groups: Iterable[Sequence[int | str]]) -> Stats:
    """Each group is a status, followed by its share of each count of `Stats`, in order."""
    totals: Counter[str] = Counter()
    statuses: Counter[str] = Counter()
    for status, *counts in groups:
        statuses[str(status)] += int(counts[0])
        totals.update(dict(zip(Stats.model_fields, map(int, counts), strict=False)))
    return Stats(**totals, statuses=dict(sorted(statuses.items())))


def check_filters(status: str | None, limit: int | None, offset: int = 0) -> None:
    if status is not None and status not in get_args(Status):
        raise InputError(f"There is no status {status!r}. Choose from {', '.join(get_args(Status))}.")
    for name, value in (("limit", limit), ("offset", offset)):
        if value is not None and (not isinstance(value, int) or value < 0):
            raise InputError(f"The {name} is {value!r}. Give a whole number, 0 or more.")


def only_match(prefix: str, matches: Sequence[str], path: Path) -> str:
    """The id that `prefix` names, given ids that begin with it, in order."""
    if prefix in matches:
        return prefix
    if not prefix or not matches:
        raise InputError(f"{path} has no trajectory with the id {prefix!r}. See `tracegym traces list`.")
    if len(matches) > 1:
        raise InputError(f"Several ids begin with {prefix!r}: {matches[0]}, {matches[1]}. Give more of it.")
    return matches[0]
