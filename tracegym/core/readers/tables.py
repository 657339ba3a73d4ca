"""Reads named columns from a CSV, TSV, xlsx or JSONL file, however people saved it."""

import csv
import io
import json
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from itertools import islice, pairwise
from typing import Any, NamedTuple

from tracegym.core.errors import InputError, describe, warn
from tracegym.core.readers.text import decode, read_bytes

MAX_BYTES = 32 << 20
MAX_UNPACKED_BYTES = 128 << 20
MAX_ROWS = 100_000
#: How far down a header is looked for.
HEADER_ROWS = 200
_LAST_ROW = 1 << 20
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060"
_ERROR = re.compile(r"#(N/A|NV|REF!|VALUE!|WERT!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!|CALC!|ERROR!|#{3,})")
_IS_ERROR = "is a spreadsheet's error. Correct the cell"
_NOT_COMPUTED = "is a formula that was never computed. Open the file in a spreadsheet program and save it"
#: A worksheet's title, and the number and cells of its header.
_SheetHeader = tuple[str, int, list[str]]


class Cell(NamedTuple):
    text: str = ""
    #: The file holds a number, so any zeros that were typed before it are gone.
    numeric: bool = False
    #: Why it has no value to use, and the remedy.
    fault: str = ""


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


def read_table(path: str | os.PathLike[str], columns: Columns, *, sheet: str | None = None) -> list[Row]:
    """The rows below the header that have something in one of the columns. The content tells the format."""
    name, data = os.fspath(path), read_bytes(path, MAX_BYTES, "Split it, or remove unused columns.")
    if data.startswith(b"PK\x03\x04"):
        return _limited(_workbook_rows(name, data, columns, sheet), name)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{name} is an old Excel file (.xls), or has a password. Save it as .xlsx without one, or as CSV."
        )
    if sheet is not None:
        raise InputError(f"{name} is not an xlsx workbook, so it has no worksheets. Leave out --sheet.")
    content, guessed = decode(name, data, save_as="CSV UTF-8 or .xlsx")
    read = _json_rows if _is_json(name, content) else _csv_rows
    rows = _limited(read(name, content, columns), name)
    doubtful = (cell.text for row in rows for cell in row.cells.values() if not cell.text.isascii())
    if guessed and (example := next(doubtful, None)):
        warn(
            f"{name} is not UTF-8, and was read as Windows-1252, as in {example[:60]!r}. "
            "If that is wrong, save it as CSV UTF-8."
        )
    return rows


def _limited(rows: Iterator[Row], name: str) -> list[Row]:
    found = list(islice((row for row in rows if any(map(any, row.cells.values()))), MAX_ROWS + 1))
    if len(found) > MAX_ROWS:
        raise InputError(f"{name} has more than {MAX_ROWS:,} rows. Split it.")
    return found


def _text_cell(text: str) -> Cell:
    text = text.strip().strip(_INVISIBLE).strip().replace("\r\n", "\n")
    if kept := re.fullmatch('="([^"]*)"', text):  # how exports keep a spreadsheet from dropping zeros
        return Cell(kept[1])
    return Cell(text, fault=_IS_ERROR if _ERROR.fullmatch(text) else "")


def _csv_rows(name: str, text: str, columns: Columns) -> Iterator[Row]:
    # With a last, empty line, a quote that is never closed always spans lines.
    lines = [*io.StringIO(text), "\n"]
    top, delimiter = _csv_header(name, lines, columns)
    records = _csv_records(name, lines, top, delimiter)
    where, header = next(records)
    positions = columns.positions(header, where)
    for where, values in records:
        if values == ["```"]:  # the end of a table that was pasted from a chat
            continue
        if len(values) > len(header) and _shifted(values, len(header), delimiter):
            raise InputError(
                f"{where}: {delimiter.join(values)[:80]!r} has more cells than the header. Put quotes around "
                f"a value that has {delimiter!r} in it, or give the last column a name."
            )
        cells = {column: _text_cell(values[at]) for column, at in positions.items() if at < len(values)}
        # Files that were joined repeat their header.
        if not any(columns.named(cell.text) for cell in cells.values()) or not columns.is_header(values):
            yield Row(where, cells)
        else:
            header, positions = values, columns.positions(values, where)


def _csv_header(name: str, lines: list[str], columns: Columns) -> tuple[int, str]:
    """The first line that is a header under some delimiter. A title above it need not be valid CSV.

    `csv.Sniffer` goes by how even the rows are, so a title or a short row defeats it.
    """
    stated = re.match(r'"?sep=([^"\r\n])', lines[0], re.IGNORECASE)
    for top in range(min(len(lines), HEADER_ROWS)):
        for delimiter in (stated[1] if stated else "") + ",;\t|":
            try:
                values = next(
                    csv.reader(islice(lines, top, None), delimiter=delimiter, skipinitialspace=True)
                )
            except csv.Error:
                continue
            if columns.is_header(values):
                return top, delimiter
    raise columns.missing(name, islice(filter(None, map(str.strip, lines)), 3))


def _csv_records(name: str, lines: list[str], top: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(islice(lines, top, None), delimiter=delimiter, skipinitialspace=True)
    row = start = top
    while start < len(lines):
        row += 1
        try:
            values, stop = next(reader), top + reader.line_num
            if stop - start > 1:  # a stray quote must not swallow the rows after it
                next(csv.reader(lines[start:stop], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise InputError(
                f"{_where(name, row, start)}: {lines[start].strip()[:80]!r} has a quote that is not closed, "
                f"or a cell of more than {csv.field_size_limit():,} characters. Correct the row."
            ) from error
        if values:
            yield _where(name, row, start), values
        start = stop


def _shifted(values: list[str], width: int, delimiter: str) -> bool:
    """Empty cells at the end are harmless, unless a decimal comma may have pushed them there."""
    split_number = delimiter == "," and any(a in ("0", "1") and b.isdigit() for a, b in pairwise(values[1:]))
    return split_number or any(value.strip() for value in values[width:])


def _where(name: str, row: int, start: int) -> str:
    return f"{name}, row {row}" + ("" if row == start + 1 else f" (line {start + 1})")


def _is_json(name: str, text: str) -> bool:
    if name.lower().endswith((".json", ".jsonl", ".ndjson")):
        return bool(re.search(r"^[ \t]*[\[{]", text, re.MULTILINE))
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def _json_rows(name: str, text: str, columns: Columns) -> Iterator[Row]:
    seen: dict[str, None] = {}
    for where, value in _json_objects(name, text):
        if not isinstance(value, dict):
            raise InputError(f"{where}: {json.dumps(value)[:80]} is not an object. Give one on each line.")
        seen |= dict.fromkeys(value)
        values = list(value.values())
        cells = {column: _json_cell(values[at]) for column, at in columns.positions(value, where).items()}
        if value and not cells:
            raise columns.missing(where, value)
        yield Row(where, cells)
    if not columns.is_header(seen):
        raise columns.missing(name, seen)


def _json_objects(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """One on each line, or spread over lines, or all in one array."""
    decoder, blank = json.JSONDecoder(object_pairs_hook=_once_each), re.compile(r"[\s\ufeff]*")
    at, counted, line = 0, 0, 1
    while (gap := blank.match(text, at)) and (at := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            shown = text[at : at + 80].partition("\n")[0]
            raise InputError(f"{name}, line {line}: {shown!r} is not JSON ({error}). Correct it.") from error
        if isinstance(value, list):
            yield from ((f"{name}, item {number}", each) for number, each in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found


def _json_cell(value: Any) -> Cell:
    if value is None or isinstance(value, str):
        return _text_cell(value or "")
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return Cell(json.dumps(value, ensure_ascii=False), numeric=type(value) is int)


def _workbook_rows(name: str, data: bytes, columns: Columns, sheet: str | None) -> Iterator[Row]:
    from openpyxl import load_workbook

    try:
        uncomputed = _check_archive(name, data)
        with warnings.catch_warnings():
            # About styles and extensions that it would drop on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            values, formulas = (
                load_workbook(io.BytesIO(data), read_only=True, data_only=computed, keep_links=False)
                for computed in (True, False)
            )
        title, top, header = _choose_sheet(name, values.worksheets, columns, sheet)
        place = f"{name}, sheet {title!r}, row"
        positions = columns.positions(header, f"{place} {top}")
        both = (_sheet_rows(book[title], top + 1, max(positions.values()) + 1) for book in (values, formulas))
        for number, (row, typed) in enumerate(zip(*both, strict=True), top + 1):
            if any(typed[at].value is not None for at in positions.values()):
                cells = {
                    column: _workbook_cell(row[at], typed[at], uncomputed) for column, at in positions.items()
                }
                if not all(columns.named(cell.text) == column for column, cell in cells.items()):
                    yield Row(f"{place} {number}", cells)
    except InputError:
        raise
    except Exception as error:  # zipfile and openpyxl raise a dozen kinds for a damaged file
        raise InputError(
            f"{name} is not a readable xlsx workbook ({describe(error)[:100]}). Save it as .xlsx or CSV."
        ) from error


def _check_archive(name: str, data: bytes) -> bool:
    """Refuses other archives. True if a program wrote the workbook and left its formulas to be computed."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        # zipfile never gives more of a member than its stated size.
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{name} unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB. Save only the sheet that is "
                "needed, or split it."
            )
        if "xl/workbook.xml" not in archive.namelist():
            kind = "an OpenDocument file (.ods)" if "mimetype" in archive.namelist() else "an archive"
            raise InputError(f"{name} is {kind}, not an xlsx workbook. Save the table as .xlsx or CSV.")
        return bool(re.search(b'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))


def _sheet_rows(sheet: Any, first: int, width: int | None = None) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state a wrong size, and rows beyond it would be lost
    return islice(sheet.iter_rows(min_row=first, max_col=width), _LAST_ROW)


def _choose_sheet(name: str, sheets: list[Any], columns: Columns, wanted: str | None) -> _SheetHeader:
    """The one worksheet that has the header."""
    titles = ", ".join(repr(sheet.title) for sheet in sheets)
    if wanted is not None:
        sheets = [sheet for sheet in sheets if sheet.title.casefold().strip() == wanted.casefold().strip()]
        if not sheets:
            raise InputError(f"{name} has no worksheet {wanted!r}. Choose from {titles}.")
    found: list[_SheetHeader] = []
    hidden: list[_SheetHeader] = []
    seen: list[str] = []
    for sheet in sheets:
        for number, row in enumerate(islice(_sheet_rows(sheet, 1), HEADER_ROWS), 1):
            texts = ["" if cell.value is None else str(cell.value) for cell in row]
            if columns.is_header(filter(None, texts)):
                (found if sheet.sheet_state == "visible" else hidden).append((sheet.title, number, texts))
                break
            if any(texts) and len(seen) < 3:
                seen.append(",".join(filter(None, texts)))
    found = found or hidden
    if not found:
        raise columns.missing(name, seen)
    if len(found) > 1:
        titles = ", ".join(repr(title) for title, *_ in found)
        raise InputError(f"{name} has such columns in several worksheets: {titles}. Choose one with --sheet.")
    return found[0]


def _workbook_cell(cell: Any, typed: Any, uncomputed: bool) -> Cell:
    from openpyxl.utils.escape import unescape

    value = cell.value
    # A program that cannot compute stores nothing, or 0. A computed empty text has the type "str".
    if typed.data_type == "f" and (
        (value is None and cell.data_type != "str") or (uncomputed and value == 0 and value is not False)
    ):
        return Cell(str(getattr(typed.value, "text", typed.value)), fault=_NOT_COMPUTED)
    if cell.data_type == "e":
        return Cell(str(value), fault=_IS_ERROR)
    if isinstance(value, bool):
        return Cell(str(value).lower())
    if isinstance(value, int | float):
        # A spreadsheet keeps 15 digits, so a longer number comes out with an exponent.
        text = f"{value:.15g}"
        if text.isdigit() and re.fullmatch("00+", cell.number_format):
            return Cell(text.zfill(len(cell.number_format)))
        return Cell(text, numeric=True)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return _text_cell("" if value is None else unescape(str(value)))
