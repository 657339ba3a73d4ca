"""`tracegym plugins`."""

import click

from tracegym.app.cli.output import json_option, print_json, print_table


@click.group("plugins")
def command() -> None:
    """See which benchmarks, models, rewards and the rest are installed."""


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
