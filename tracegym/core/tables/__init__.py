"""Reads named columns from a CSV, TSV, xlsx or JSONL file, however people saved it."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tracegym.core.errors import InputError, warn
from tracegym.core.tables import text
from tracegym.core.tables.cells import Cell, Columns, Row

__all__ = ["Cell", "Columns", "Row", "read_table"]

MAX_BYTES = 32 << 20
MAX_ROWS = 100_000


def read_table(path: str | os.PathLike[str], columns: Columns, *, sheet: str | None = None) -> list[Row]:
    """The rows below the header that have something in one of the columns. The content tells the format."""
    name, data = os.fspath(path), _bytes(path)
    if data.startswith(b"PK\x03\x04"):
        from tracegym.core.tables.workbook import workbook_rows

        return _limited(workbook_rows(name, data, columns, sheet), name)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{name} is an old Excel file (.xls), or has a password. Save it as .xlsx without one, or as CSV."
        )
    if sheet is not None:
        raise InputError(f"{name} is not an xlsx workbook, so it has no worksheets. Leave out --sheet.")
    content, guessed = text.decode(name, data)
    read = text.json_rows if text.is_json(name, content) else text.delimited_rows
    rows = _limited(read(name, content, columns), name)
    doubtful = (cell.text for row in rows for cell in row.cells.values() if not cell.text.isascii())
    if guessed and (example := next(doubtful, None)):
        warn(
            f"{name} is not UTF-8, and was read as Windows-1252, as in {example[:60]!r}. "
            "If that is wrong, save it as CSV UTF-8."
        )
    return rows


def _bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}. Give a CSV, TSV, xlsx or JSONL file.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Split it, or remove unused columns.")
    return data


def _limited(rows: Iterator[Row], name: str) -> list[Row]:
    found = list(islice((row for row in rows if any(map(any, row.cells.values()))), MAX_ROWS + 1))
    if len(found) > MAX_ROWS:
        raise InputError(f"{name} has more than {MAX_ROWS:,} rows. Split it.")
    return found
