"""What commands print: one JSON value, or text that cannot act on the terminal."""

import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from typing import Any

import click

from tracegym.core.errors import printable


def _reserve_stdout(context: click.Context, parameter: click.Parameter, as_json: bool) -> bool:
    """With --json, whatever a benchmark or plugin prints goes to stderr."""
    if as_json:
        context.meta["stdout"] = sys.stdout
        context.with_resource(redirect_stdout(sys.stderr))
    return as_json


json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_reserve_stdout, help="Print one JSON value on stdout."
)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2), file=click.get_current_context().meta["stdout"])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, one line a row. Nothing is cut or read as markup."""
    from rich.cells import cell_len

    lines = [[" ".join(printable(str(cell)).split()) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        click.echo("  ".join(cells).rstrip())


def print_load_line(folder: str) -> None:
    click.echo('Load the checkpoint into your agent ("langchain", "autogen" or "strands"):')
    literal = json.dumps(folder, ensure_ascii=False)
    click.echo(printable(f'  model = tracegym.load({literal}, framework="langchain")'))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def what_next(store: str) -> str:
    return printable(
        f"{store} has no runs yet. Record your agent with tracegym.record(agent, store={store!r}), or try:\n"
        f"  tracegym collect --benchmark minictf --model expert --tasks 10 --store {shlex.quote(store)}"
    )
