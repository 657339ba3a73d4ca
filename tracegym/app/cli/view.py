"""`tracegym view`."""

import signal
from contextlib import suppress
from typing import Any

import click

from tracegym.app.cli.options import options_of
from tracegym.app.cli.output import json_option, print_json
from tracegym.app.viewer import ViewSettings, view
from tracegym.core.errors import printable


@click.command("view")
@click.option(
    "--store", default="traces.db", metavar="PATH", help="A store, a JSONL trace or a run's folder."
)
@options_of(ViewSettings)
@json_option
def command(as_json: bool, store: str, **options: Any) -> None:
    """Look inside runs, transcripts and evaluations in a browser."""
    with view(store, **options) as viewer, suppress(KeyboardInterrupt):
        for stop in (signal.SIGINT, signal.SIGTERM):  # a script's `&` starts it with SIGINT ignored
            signal.signal(stop, signal.default_int_handler)
        if as_json:
            print_json({"url": viewer.url, "store": store})
        else:
            click.echo(printable(f"Open {viewer.url} to see {store}. Ctrl-C stops the viewer."))
        viewer.wait()
