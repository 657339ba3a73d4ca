"""Describes a list by the runs that it has in common with an earlier one."""

from typing import Any, NamedTuple


class Run(NamedTuple):
    """The slice `start:stop` of the old list if `copied`, and otherwise of the new one."""

    copied: bool
    start: int
    stop: int


def runs(old: list[Any], new: list[Any], anchor: int, *, as_read: bool = False) -> list[Run]:
    """Runs that make `new` when joined. A copied run has at least `anchor` items.

    One greedy pass, not a shortest diff: appending costs one comparison of the lists, and a history that
    was trimmed or edited in the middle is picked up again after the change. `as_read` is for showing people
    what is new: nothing is skipped to save time, and what is copied keeps its order.
    """
    found: list[Run] = []
    at = unmatched = cursor = copied = 0
    while old and at + anchor <= len(new):
        start = _find(old, new[at : at + anchor], cursor)
        if start is None and cursor and 2 * copied < len(old) and not as_read:
            start = _find(
                old, new[at : at + anchor], 0
            )  # a match far ahead must not cost all that it skipped
        if start is None:
            # Growing strides, so that two unrelated lists cost few searches.
            at += 1 if as_read else max(anchor, (at - unmatched) // 2)
            continue
        if unmatched < at:
            found.append(Run(False, unmatched, at))
        length = _agreement(old, start, new, at)
        cursor, copied = start + length, copied + length
        found.append(Run(True, start, cursor))
        at = unmatched = at + length
    if unmatched < len(new):
        found.append(Run(False, unmatched, len(new)))
    return found


def _find(items: list[Any], wanted: list[Any], start: int) -> int | None:
    try:
        while True:
            start = items.index(wanted[0], start)
            if items[start : start + len(wanted)] == wanted:
                return start
            start += 1
    except ValueError:
        return None


def _agreement(old: list[Any], start: int, new: list[Any], at: int) -> int:
    """How many items agree from there on. Slices are compared, which keeps the loop out of Python."""
    length, stride, most = 0, 1024, min(len(old) - start, len(new) - at)
    while stride := min(stride, most - length):
        if old[start + length : start + length + stride] == new[at + length : at + length + stride]:
            length += stride
        else:
            stride //= 2
    return length
