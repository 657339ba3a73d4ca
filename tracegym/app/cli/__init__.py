"""The `tracegym` command: finds the subcommand, and turns errors into exit codes."""

import sys
import warnings
from importlib import import_module
from typing import Any

import click

from tracegym.core.errors import InputError, TracegymError

_COMMANDS = ("demo", "collect", "train", "eval", "compare", "traces", "plugins")


class _Commands(click.Group):
    """Each subcommand is the `command` of the module with its name, imported when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        from tracegym.app.cli.output import printable

        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: click.echo(
                    f"Warning: {printable(str(message))}", file=sys.stderr
                )
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (TracegymError, OSError) as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="tracegym")
def main() -> None:
    """Record agents, train a small model on the traces, and swap it back in."""
