"""Writes docs/commands.md and docs/recipe-keys.md from the code: `python scripts/reference.py`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tracegym.app.cli import main
from tracegym.pipeline.agents import AgentSettings
from tracegym.pipeline.recipe.settings import Recipe

DOCS = Path(__file__).parents[1] / "docs"
_MADE = "`python scripts/reference.py` writes this page from the code."

Row = tuple[str, str, str]


def commands_page() -> str:
    commands = dict(_commands(main, ""))
    rows = {name: [_flag(each) for each in _options(command)] for name, command in commands.items()}
    episodes = [row for row in rows["eval"] if _name(row) in AgentSettings.model_fields]
    parts = [
        f"# Commands\n\n{_MADE} `--help` on any command says the same.",
        "Every command takes `--json`, and then prints one JSON value on stdout. Progress goes to stderr. "
        "Exit 0 is success, 1 a failed run and 2 bad input.",
    ]
    for name, command in commands.items():
        usage = " ".join([name, *command.collect_usage_pieces(click.Context(command))[1:]])
        summary = " ".join((command.help or "").replace("\b", "").split())
        parts.append(f"## {name}\n\n`tracegym {usage}`: {summary}")
        shared = [row for row in episodes if row in rows[name]]
        if own := [row for row in rows[name] if row not in shared]:
            parts.append(_table("Option", own))
        if shared:
            but = "".join(f", but not {row[0]}" for row in episodes if row not in shared)
            parts.append(f"It also takes [the options of episodes](#options-of-episodes){but}.")
    return "\n\n".join([*parts, "## Options of episodes", _table("Option", episodes)]) + "\n"


def recipe_page() -> str:
    sections = {name: kind for name, field in Recipe.model_fields.items() if (kind := _section(field))}
    top = [_key(name, field) for name, field in Recipe.model_fields.items() if name not in sections]
    top.sort(key=lambda row: row[1] != "Required")
    parts = [
        f"# Recipe keys\n\n{_MADE} [Recipes](recipes.md) explains how they work together.",
        "## At the top",
        _table("Key", top),
    ]
    for name, kind in sections.items():
        rows = [_key(key, field) for key, field in kind.model_fields.items()]
        parts += [f"## {name}", _table("Key", [row for row in rows if row not in top])]
        if again := [row[0] for row in rows if row in top]:
            parts.append(f"It may also have its own {', '.join(again)}.")
    return "\n\n".join(parts) + "\n"


def pages() -> dict[Path, str]:
    return {DOCS / "commands.md": commands_page(), DOCS / "recipe-keys.md": recipe_page()}


def _commands(group: click.Group, prefix: str) -> Iterator[tuple[str, click.Command]]:
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from _commands(command, f"{prefix}{name} ")
        elif command:
            yield prefix + name, command


def _options(command: click.Command) -> list[click.Option]:
    return [each for each in command.params if isinstance(each, click.Option) and each.name != "as_json"]


def _flag(option: click.Option) -> Row:
    flags = "/".join([*option.opts, *option.secondary_opts])
    if not option.is_flag:
        flags += f" {option.make_metavar(click.Context(main))}"
    default = (
        option.show_default if isinstance(option.show_default, str) else option.to_info_dict()["default"]
    )
    if option.is_flag and default is False and not option.secondary_opts:
        default = None
    return f"`{flags}`", "Required" if option.required else _value(default), option.help or ""


def _name(row: Row) -> str:
    return row[0].strip("`-").split()[0].replace("-", "_")


def _section(field: FieldInfo) -> type[BaseModel] | None:
    kinds = (field.annotation, *get_args(field.annotation))
    return next((each for each in kinds if isinstance(each, type) and issubclass(each, BaseModel)), None)


def _key(name: str, field: FieldInfo) -> Row:
    meaning = (field.description or "").replace("May be repeated.", "May be a list.")
    if get_origin(field.annotation) is Literal:
        meaning += f" One of {', '.join(f'`{each}`' for each in get_args(field.annotation))}."
    return f"`{name}`", "Required" if field.is_required() else _value(field.default), meaning.strip()


def _value(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return ", ".join(map(_value, value))
    return "" if value is None else f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _table(title: str, rows: Iterable[Row]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return "\n".join(
        [f"| {title} | Default | Meaning |", "|---|---|---|", *(f"| {each} |" for each in lines)]
    )


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
