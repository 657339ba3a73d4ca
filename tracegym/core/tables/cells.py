"""The rows of a table, and how its header is recognised."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tracegym.core.errors import InputError

#: How far down a header is looked for.
HEADER_ROWS = 200
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060"
_ERROR = re.compile(r"#(N/A|NV|REF!|VALUE!|WERT!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!|CALC!|ERROR!|#{3,})")


class Cell(NamedTuple):
    text: str = ""
    #: The file holds a number, so any zeros that were typed before it are gone.
    numeric: bool = False
    #: Why it has no value to use, and the remedy.
    fault: str = ""


def text_cell(text: str) -> Cell:
    text = text.strip().strip(_INVISIBLE).strip().replace("\r\n", "\n")
    if kept := re.fullmatch('="([^"]*)"', text):  # how exports keep a spreadsheet from dropping zeros
        return Cell(kept[1])
    return Cell(text, fault="is a spreadsheet's error. Correct the cell" if _ERROR.fullmatch(text) else "")


class Row(NamedTuple):
    #: The file and the row, for messages.
    where: str
    cells: dict[str, Cell]

    def text(self, column: str) -> str:
        """Empty if there is no such column. Raises InputError for a cell that has no value to use."""
        cell = self.cells.get(column, Cell())
        if cell.fault:
            raise self.refusal(column, cell.fault)
        return cell.text

    def refusal(self, column: str, fault: str) -> InputError:
        text = self.cells[column].text
        return InputError(f"{self.where}: the {column} {text[:80] + '...' * (len(text) > 80)!r} {fault}.")


@dataclass(frozen=True)
class Columns:
    """What to read. Names are in lower case, with nothing between their words."""

    #: A header has at least one column of each group.
    needed: Sequence[Sequence[str]]
    optional: Sequence[str] = ()
    #: Other names for them.
    aliases: Mapping[str, str] = field(default_factory=dict)

    def named(self, heading: str) -> str | None:
        word = re.sub(rf"[\s_.:*\-{_INVISIBLE}]", "", heading[:200].casefold())
        word = self.aliases.get(word, word)
        return word if any(word in group for group in (*self.needed, self.optional)) else None

    def is_header(self, headings: Iterable[str]) -> bool:
        found = set(map(self.named, headings))
        return all(found.intersection(group) for group in self.needed)

    def positions(self, headings: Iterable[str], where: str) -> dict[str, int]:
        found: dict[str, int] = {}
        for position, heading in enumerate(headings):
            if (name := self.named(heading)) and found.setdefault(name, position) != position:
                raise InputError(f"{where}: there are two columns for {name}. Rename or remove one.")
        return found

    def missing(self, where: str, seen: Iterable[str]) -> InputError:
        """`seen` has the start of the table, to show what is there instead."""
        wanted = ", and ".join("a column named " + " or ".join(group) for group in self.needed)
        start = " / ".join(seen)[:200]
        return InputError(
            f"{where} has no header with {wanted}: {f'it has {start!r}' if start else 'it is empty'}. "
            "Name the columns so, in a row above the values."
        )
