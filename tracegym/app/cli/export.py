"""`tracegym export`."""

import shlex
from pathlib import Path
from typing import Any

import click

from tracegym.app.cli.options import options_of
from tracegym.app.cli.output import json_option, print_json
from tracegym.core.errors import printable
from tracegym.pipeline.export import ExportOptions, export_checkpoint


@click.command("export")
@click.argument("checkpoint")
@click.option("--out", required=True, metavar="PATH", help="A new folder, or for gguf also a FILE.gguf.")
@options_of(ExportOptions)
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Write a checkpoint for vLLM, Ollama or llama.cpp."""
    result = export_checkpoint(**options)
    if as_json:
        return print_json(result.model_dump())
    lines = [f"Wrote {result.path} ({sum(result.files.values()) / 1e6:,.1f} MB)."]
    if result.modelfile:
        lines += [
            "Serve it with either of:",
            f"  llama-server --jinja -m {shlex.quote(result.path)}",
            f"  ollama create agent -f {shlex.quote(result.modelfile)}",
        ]
    else:
        lines.append(f"{Path(result.path, 'README.md')} says how to load it, and how to serve it with vLLM.")
    click.echo(printable("\n".join(lines)))
