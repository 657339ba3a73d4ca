"""Progress bars and notes, on stderr."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 10


class Advance(Protocol):
    def __call__(self, status: str, left: int | None = None) -> None:
        """One more unit of work is done. `left` is a new estimate of how many remain."""


@cache
def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    _console().print(text)


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """A bar with the time left. In a log, where a bar cannot be redrawn, a line now and then."""
    live = _console().is_terminal
    columns = (
        TextColumn("{task.description:<22}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
    )
    bar = Progress(
        *columns, console=_console(), disable=not live, refresh_per_second=2, speed_estimate_period=600
    )
    row = bar.add_task(title, total=total, status="")
    started = printed = time.monotonic()
    done = 0

    def advance(status: str, left: int | None = None) -> None:
        nonlocal done, printed, total
        done, now = done + 1, time.monotonic()
        total = total if left is None else done + left
        bar.update(row, completed=done, total=total, status=status)
        if not live and (done == total or now - printed >= _SECONDS_BETWEEN_LINES):
            printed, wait = now, timedelta(seconds=round((now - started) / done * (total - done)))
            timing = f"took {timedelta(seconds=round(now - started))}" if done == total else f"{wait} left"
            note(f"{title}: {done}/{total}, {timing}. {status}")

    with bar:
        yield advance
