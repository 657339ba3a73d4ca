"""Tables in xlsx workbooks."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from tracegym.core.errors import InputError, describe
from tracegym.core.tables.cells import HEADER_ROWS, Cell, Columns, Row, text_cell

MAX_UNPACKED_BYTES = 128 << 20
#: A worksheet's title, and the number and cells of its header.
_Header = tuple[str, int, list[str]]
_LAST_ROW = 1 << 20
_NOT_COMPUTED = "is a formula that was never computed. Open the file in a spreadsheet program and save it"


def workbook_rows(name: str, data: bytes, columns: Columns, sheet: str | None) -> Iterator[Row]:
    try:
        uncomputed = _inspect(name, data)
        with warnings.catch_warnings():
            # About styles and extensions that it would drop on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            values, formulas = (
                load_workbook(io.BytesIO(data), read_only=True, data_only=computed, keep_links=False)
                for computed in (True, False)
            )
        title, top, header = _choose(name, values.worksheets, columns, sheet)
        place = f"{name}, sheet {title!r}, row"
        positions = columns.positions(header, f"{place} {top}")
        both = (_rows(book[title], top + 1, max(positions.values()) + 1) for book in (values, formulas))
        for number, (row, typed) in enumerate(zip(*both, strict=True), top + 1):
            if any(typed[at].value is not None for at in positions.values()):
                cells = {column: _cell(row[at], typed[at], uncomputed) for column, at in positions.items()}
                if not all(columns.named(cell.text) == column for column, cell in cells.items()):
                    yield Row(f"{place} {number}", cells)
    except InputError:
        raise
    except Exception as error:  # zipfile and openpyxl raise a dozen kinds for a damaged file
        raise InputError(
            f"{name} is not a readable xlsx workbook ({describe(error)[:100]}). Save it as .xlsx or CSV."
        ) from error


def _inspect(name: str, data: bytes) -> bool:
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


def _rows(sheet: Any, first: int, width: int | None = None) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state a wrong size, and rows beyond it would be lost
    return islice(sheet.iter_rows(min_row=first, max_col=width), _LAST_ROW)


def _choose(name: str, sheets: list[Any], columns: Columns, wanted: str | None) -> _Header:
    """The one worksheet that has the header."""
    titles = ", ".join(repr(sheet.title) for sheet in sheets)
    if wanted is not None:
        sheets = [sheet for sheet in sheets if sheet.title.casefold().strip() == wanted.casefold().strip()]
        if not sheets:
            raise InputError(f"{name} has no worksheet {wanted!r}. Choose from {titles}.")
    found: list[_Header] = []
    hidden: list[_Header] = []
    seen: list[str] = []
    for sheet in sheets:
        for number, row in enumerate(islice(_rows(sheet, 1), HEADER_ROWS), 1):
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


def _cell(cell: Any, typed: Any, uncomputed: bool) -> Cell:
    value = cell.value
    # A program that cannot compute stores nothing, or 0. A computed empty text has the type "str".
    if typed.data_type == "f" and (
        (value is None and cell.data_type != "str") or (uncomputed and value == 0 and value is not False)
    ):
        return Cell(str(getattr(typed.value, "text", typed.value)), fault=_NOT_COMPUTED)
    if cell.data_type == "e":
        return Cell(str(value), fault="is a spreadsheet's error. Correct the cell")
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
    return text_cell("" if value is None else unescape(str(value)))
