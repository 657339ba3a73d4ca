"""`new_plugin`: writes an installable package from the templates beside this file."""

import importlib.util
import os
import re
import shutil
from importlib import metadata, resources
from pathlib import Path
from string import Template

from tracegym.core.errors import InputError
from tracegym.core.registry import KINDS, registry
from tracegym.pipeline.destinations import check_folder

_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
#: Words that a spec or a command already gives a meaning.
_RESERVED = ("composite", "cmd", "vllm", "auto")
_USES = {
    "adapter": "tracegym eval --benchmark minictf --model expert --agent $name --tasks 5",
    "recorder": "tracegym collect --benchmark minictf --model expert --tasks 5 --store $name:runs",
    "benchmark": "tracegym collect --benchmark $name --model expert --tasks 50 --store traces.db",
    "model": "tracegym eval --benchmark minictf --model $name:unknown --tasks 5",
    "reward": "tracegym train grpo --model MODEL --benchmark minictf --reward $name=1 --out runs/a",
    "sandbox": "tracegym eval --benchmark minictf --model expert --sandbox $name --tasks 5",
    "format": "tracegym traces export --store traces.db --format $name",
    "trainer": "tracegym run recipe.yaml  # with `trainer: $name` in its sft section",
}


def new_plugin(kind: str, name: str, out: str | os.PathLike[str] | None = None) -> Path:
    """Write the package into `out`, or else ./NAME, and return that folder. Nothing is ever replaced."""
    if kind not in KINDS:
        raise InputError(f"There is no kind of plugin called {kind!r}. Choose from {', '.join(KINDS)}.")
    _check_name(name)
    folder = Path(os.path.expanduser(name if out is None else out))  # noqa: PTH111 - Path's raises on ~nobody
    check_folder(folder)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} exists and is not empty. Choose another name or --out, or remove it.")
    files, existed = _files(kind, name), folder.exists()
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with (folder / path).open("x", encoding="utf-8") as file:
                file.write(text)
    except FileExistsError:  # another program is writing there, so nothing of it may be removed
        raise
    except OSError:
        if not existed:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _module(name: str) -> str:
    return "tracegym_" + name.replace("-", "_")


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or not 2 <= len(name) <= 40:
        example = "-".join(re.findall("[a-z0-9]+", name.lower()))
        example = example if _NAME.fullmatch(example) and 2 <= len(example) <= 40 else "log-hunt"
        raise InputError(
            f"{name[:60]!r} cannot be a plugin's name. Use 2 to 40 small letters and digits, starting with a "
            f"letter, with - or _ between words, as in {example}."
        )
    for kind in KINDS:
        if entry := registry().entries(kind).get(name):
            raise InputError(f"The name {name} is taken by a {kind} of {entry.package}. Choose another.")
    if name in _RESERVED:
        raise InputError(f"The name {name} already has a meaning in tracegym. Choose another.")
    if importlib.util.find_spec(module := _module(name)) or any(metadata.distributions(name=module)):
        raise InputError(f"The name {name} is taken: {module} is installed. Choose another.")


def _files(kind: str, name: str) -> dict[str, str]:
    module, title = _module(name), "".join(map(str.capitalize, re.split("[-_]", name)))
    attribute = {"reward": "reward", "trainer": "train"}.get(
        kind, title.removesuffix(kind.title()) + kind.title()
    )
    values = {
        "kind": kind,
        "name": name,
        "module": module,
        "package": module.replace("_", "-"),
        "attribute": attribute,
        "hook": KINDS[kind],
        "requirement": "tracegym[train]" if kind == "trainer" else "tracegym",
        "use": Template(_USES[kind]).substitute(name=name),
        "few": ", tasks=10" * (kind == "benchmark"),
        "more_hooks": "",
    }

    def filled(template: str) -> str:
        text = resources.files(__name__).joinpath("templates", f"{template}.tmpl").read_text("utf-8")
        return Template(text).substitute(values)

    plugin = filled(kind)
    values["summary"] = plugin.partition("\n")[0].strip('"')
    if kind == "adapter":
        values["more_hooks"] = filled("framework_hook")
    return {
        "pyproject.toml": filled("pyproject"),
        "README.md": filled("readme"),
        f"{module}/__init__.py": filled("hooks"),
        f"{module}/{kind}.py": plugin,
        f"tests/test_{module.removeprefix('tracegym_')}.py": filled("test"),
    }
