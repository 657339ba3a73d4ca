"""Reads the rows of a Parquet file as JSON records."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from typing import IO, Any

from tracegym.core.errors import InputError
from tracegym.core.formats import Lose, Record
from tracegym.recorders.formats.conversion.json_values import check_depth, mapping, parsed
from tracegym.recorders.formats.conversion.messages import read_tools
from tracegym.recorders.formats.files.results import Bad, Found, Reading

_BATCH_BYTES = 4 << 20
#: A file's header gives the size with repeated values counted once, so batches are small whatever it says.
_BATCH_ROWS = 16
_TOOLS = ("tools", "functions")
_ARGUMENTS = ("arguments", "input", "args")


def rows(stream: IO[bytes], name: str, reading: Reading) -> Iterator[Found | Bad]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"{name} is Parquet, which needs the 'parquet' extra ({error}). Install tracegym again with it: "
            'in its checkout, pip install ".[parquet]"'
        ) from error
    number = 0
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            usual = group.total_byte_size // max(group.num_rows, 1) + 1
            if usual > reading.most:
                yield Bad(f"{name}, rows {number + 1} to {number + group.num_rows}", reading.too_large)
                number += group.num_rows
                continue
            size = max(1, min(_BATCH_ROWS, _BATCH_BYTES // usual))
            for batch in file.iter_batches(size, [index], use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield _record(row, batch.schema, f"{name}, row {number}", reading)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        where = f"{name}, row {number + 1}" if number else name
        yield Bad(where, f"it is Parquet that is cut off or damaged ({str(error).strip()})")


def _record(row: Record, columns: Any, where: str, reading: Reading) -> Found | Bad:
    try:
        check_depth(row)
    except ValueError as error:
        return Bad(where, str(error))
    record = _Row(reading.lose).read(row, columns)
    if len(json.dumps(record, ensure_ascii=False)) > reading.most:
        return Bad(where, reading.too_large)
    return Found(where, record)


class _Row:
    """Parquet gives every object the keys of all the others in its column, as nulls. Those are taken out.

    A value comes with its Arrow type, and the arguments of a call with their JSON schema.
    """

    def __init__(self, lose: Lose) -> None:
        self._lose = lose
        self._parameters: dict[str, Record] = {}

    def read(self, row: Record, columns: Any) -> Record:
        record: Record = {}
        for key in sorted(row, key=lambda key: key not in _TOOLS):
            record[key] = self._field(key, row[key], columns.field(key).type, {})
            with suppress(ValueError):  # the format will say what is wrong
                for tool in read_tools(record[key]) if key in _TOOLS else []:
                    function = mapping(tool.get("function"))
                    self._parameters[str(function.get("name"))] = mapping(function.get("parameters"))
        return {key: record[key] for key in row if row[key] is not None}

    def _field(self, key: str, value: Any, sort: Any, schema: Record) -> Any:
        """Hugging Face's `datasets` keeps objects of mixed shapes as JSON text."""
        plain = self._plain(value, sort, schema)
        listed = key in ("messages", "tools", "tool_calls", "conversations") and isinstance(plain, list)
        return [parsed(each) for each in plain] if listed else plain

    def _plain(self, value: Any, sort: Any, schema: Record) -> Any:
        sort = getattr(sort, "storage_type", sort)
        if isinstance(value, list) and hasattr(sort, "item_type"):  # a map, which has only its own keys
            return {str(key): self._field(key, each, sort.item_type, {}) for key, each in value}
        if isinstance(value, dict):
            return self._struct(value, sort, schema)
        if isinstance(value, list):
            return [self._plain(each, sort.value_type, mapping(schema.get("items"))) for each in value]
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError:
                self._lose("binary values, such as images")
                return None
        if isinstance(value, date | time):
            return value.isoformat()
        if isinstance(value, Decimal):
            return float(value)
        return value if value is None or isinstance(value, str | int | float) else str(value)

    def _struct(self, value: Record, sort: Any, schema: Record) -> Record:
        sorts = {key: sort.field(key).type for key in value}
        # A key that has no value in any row is there only because somebody wrote null.
        written = {key for key, each in sorts.items() if str(each) == "null"}
        nulls = {key for key, each in value.items() if each is None}
        declared = mapping(schema.get("properties"))
        if declared:
            required = listed if isinstance(listed := schema.get("required"), list) else []
            real = {key for key in declared if key in written or key in required}
        else:
            real = written if nulls == written else written & {"default", "const"}
            real |= {"default"} if _allows_null(value) else set()
        called = self._parameters.get(str(value.get("name")), {})
        return {
            key: self._field(
                key, each, sorts[key], called if key in _ARGUMENTS else mapping(declared.get(key))
            )
            for key, each in value.items()
            if key in real or key not in nulls
        }


def _allows_null(schema: Record) -> bool:
    """As the schema of an optional parameter does, whose default is then null."""
    options = schema.get("anyOf")
    types = (
        [mapping(each).get("type") for each in options] if isinstance(options, list) else schema.get("type")
    )
    return isinstance(types, list) and "null" in types
