"""Imports the object that `module:attribute` or `file.py:attribute` names."""

import hashlib
import importlib
import importlib.util
import os
import re
import shlex
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from tracegym.core.errors import InputError, describe

#: How the name of each module that was loaded from a `file.py` begins.
FILE_MODULES = "tracegym_file_"
#: The attribute in which such a module has the hash of the text that was loaded.
FILE_HASH = "__tracegym_hash__"
_REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*")


class LoadError(InputError):
    """The code that was named is there, and failed when it was imported."""


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def load_reference(text: str) -> Any:
    """The user's object. Its module is also looked for in the working folder, as `python -m` would."""
    source, _, attribute = text.rpartition(":")
    try:
        module = import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        if source.endswith(".py"):
            absent = not os.path.isfile(os.path.expanduser(source))  # noqa: PTH111, PTH113 - never raise
        else:
            absent = isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}.")
        raise (InputError if absent else LoadError)(f"Cannot load {text}: {describe(error)}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise InputError(f"Cannot load {text}: {source} has no attribute {attribute!r}.") from None


def path_hint(name: str, kind: str | None) -> str:
    """What to write, where a bare path was given in place of a plugin's name."""
    if name.endswith(".py"):
        return f" Name the class or function in it, as in {name}:Name."
    if name and os.path.lexists(Path(name, "pyproject.toml")):
        place = shlex.quote(str(Path(name).absolute()))
        return f" Install that package with `pip install -e {place}`, and give its plugin's name."
    if kind in ("benchmark", None) and os.path.lexists(name):
        return f" Put the benchmark that reads it first, as in tasks:{name} for a task file."
    return ""


def _import_module(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    name = FILE_MODULES + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"there is no file {path}.")
    _search(path.parent)
    # Dataclasses and pydantic look their module up while it is still running.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        vars(module)[FILE_HASH] = hashlib.sha256(path.read_bytes()).hexdigest()
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def name_of(function: object) -> str:
    inner = getattr(function, "func", function)
    return f"{inner.__module__}:{getattr(inner, '__qualname__', type(inner).__name__)}"
