"""`tracegym plugins`."""

import shlex
from typing import Any

import click

from tracegym.app.cli.options import options_of
from tracegym.app.cli.output import json_option, print_json, print_table
from tracegym.core.errors import TracegymError, printable
from tracegym.core.registry import KINDS
from tracegym.testing import CheckSettings

_KIND = click.Choice(list(KINDS), case_sensitive=False)


@click.group("plugins")
def command() -> None:
    """List, start and check benchmarks, models, rewards and the rest."""


@command.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List every plugin, with the package that offers it."""
    from tracegym.app.plugins import list_plugins

    plugins = list_plugins()
    if as_json:
        print_json(plugins)
    else:
        print_table(("kind", "name", "package", "summary"), (list(plugin.values()) for plugin in plugins))


@command.command("new")
@click.argument("kind", type=_KIND)
@click.argument("name")
@click.option("--out", metavar="DIR", help="The package's folder, new or empty. Left out: ./NAME.")
@json_option
def new(kind: str, name: str, out: str | None, as_json: bool) -> None:
    """Write an installable package with a small working plugin, and its test."""
    from tracegym.app.scaffolding import new_plugin

    folder = new_plugin(kind, name, out=out)
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    if as_json:
        print_json({"kind": kind, "name": name, "path": str(folder), "files": files})
        return
    # With no slash, pip would look the name up in its index.
    place = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    lines = [f"Wrote {folder}:", *(f"  {file}" for file in files), "Install it and check it:"]
    click.echo(
        printable("\n".join([*lines, f"  pip install -e {place}", f"  tracegym plugins check {name}"]))
    )


@command.command("check")
@click.argument("name")
@click.option("--kind", type=_KIND, help="Left out: each kind that has this name.")
@options_of(CheckSettings)
@json_option
def check(name: str, kind: str | None, as_json: bool, **options: Any) -> None:
    """Run the conformance suite on a plugin. Exits 1 if a check fails, or if none can run.

    NAME may also be name:argument, module:attribute or file.py:attribute.
    """
    from tracegym.app.plugins import check_plugin

    report = check_plugin(name, kind, **options)
    if as_json:
        print_json(report.model_dump())
    else:
        click.echo(printable(report.text()))
    if report.failures:
        raise TracegymError(f"{name} failed: {', '.join(each.name for each in report.failures)}.")
    if not report.passed:
        raise TracegymError(f"No check of {name} could run. The report says why.")
