"""Finds plugins through the `tracegym` entry-point group, loads them by name and calls their hooks."""

import difflib
import importlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pluggy

from tracegym.core.errors import InputError, describe, warn
from tracegym.core.hooks import EVENT_HOOKS, Hooks, Lazy, hookimpl, shielded
from tracegym.core.system.references import LoadError, is_reference, load_reference, path_hint

if TYPE_CHECKING:
    from tracegym.core.stored import Traces

KINDS = {
    "adapter": "tracegym_adapters",
    "recorder": "tracegym_recorders",
    "benchmark": "tracegym_benchmarks",
    "model": "tracegym_models",
    "reward": "tracegym_rewards",
    "sandbox": "tracegym_sandboxes",
    "format": "tracegym_formats",
    "trainer": "tracegym_trainers",
}


@dataclass(frozen=True)
class Entry:
    """One named plugin, perhaps not imported yet."""

    kind: str
    name: str
    package: str
    offer: Any

    @property
    def summary(self) -> str:
        if isinstance(self.offer, Lazy):
            return self.offer.summary
        return (inspect.getdoc(self.offer) or "").partition("\n")[0]

    def load(self) -> Any:
        if not isinstance(self.offer, Lazy):
            return self.offer
        module, _, attribute = self.offer.target.partition(":")
        try:
            return getattr(importlib.import_module(module), attribute)
        except (Exception, SystemExit) as error:  # importing runs the plugin's code
            what, extra = f"The {self.kind} {self.name!r}", self.offer.extra
            if isinstance(error, ImportError) and extra:
                raise LoadError(
                    f"{what} needs the {extra!r} extra ({error}). Install {self.package} again with it: "
                    f'in its checkout, pip install ".[{extra}]"'
                ) from error
            raise LoadError(f"{what} of {self.package} failed to load: {describe(error)}") from error


class _Refused(InputError):
    """A plugin's hooks or names are wrong. Any other InputError is its own code's, and stops only it."""


class Registry:
    """All plugins. One that fails to import is listed in `broken`, and the rest go on."""

    def __init__(self, points: Iterable[EntryPoint] = ()) -> None:
        self._manager = pluggy.PluginManager("tracegym")
        self._manager.add_hookspecs(Hooks)
        self._plugins: list[object] = []
        self._entries: dict[str, dict[str, Entry]] = {kind: {} for kind in KINDS}
        #: The cause for each "entry point (package)".
        self.broken: dict[str, str] = {}
        # pluggy's own loader stops at the first broken plugin and skips a repeated name in silence.
        for point in points:
            package = point.dist.name if point.dist else point.module
            try:
                self.register(point.load(), package)
            except _Refused:
                raise
            except (Exception, SystemExit) as error:  # noqa: BLE001 - the plugin's code
                self.broken[f"{point.name} ({package})"] = describe(error)
                warn(f"The plugin {point.name} of {package} failed to load: {describe(error)}")

    def register(self, plugin: object, package: str) -> None:
        """Add a module or object that implements hooks. Nothing is added if any of it is wrong."""
        if any(plugin is each for each in self._plugins):
            raise InputError(f"{package} names a plugin that is registered already.")
        hooks: dict[str, Any] = {}
        # pluggy is given a copy of the plugin's hooks, in which each listener is shielded.
        copy = ModuleType(package)
        for name in dir(plugin):
            if (options := self._manager.parse_hookimpl_opts(plugin, name)) is not None:
                hook = options.get("specname") or name
                hooks[hook] = function = getattr(plugin, name)
                if hook in EVENT_HOOKS:
                    who = f"The {hook.removeprefix('tracegym_')} hook of {package}"
                    is_wrapper = options["wrapper"] or options["hookwrapper"]
                    function = hookimpl(**options)(shielded(function, who, wrapper=is_wrapper))
                setattr(copy, name, function)
        known = [name for name in vars(Hooks) if name.startswith("tracegym_")]
        for name in sorted(hooks.keys() - set(known)):
            raise _Refused(f"{package} implements an unknown hook, {name}.{suggest(name, known)}")
        offered = [
            Entry(kind, name, package, offer)
            for kind, hook in KINDS.items()
            if hook in hooks
            for name, offer in (hooks[hook]() or {}).items()
        ]
        for entry in offered:
            if rival := self._entries[entry.kind].get(entry.name):
                raise _Refused(
                    f"Both {rival.package} and {package} offer a {entry.kind} named {entry.name!r}. "
                    "Uninstall or rename one."
                )
        name = f"{package}:{id(copy)}"
        try:
            self._manager.register(copy, name)
        except pluggy.PluginValidationError as error:
            self._manager.unregister(name=name)
            raise _Refused(f"{package} implements a hook wrongly: {error}") from error
        self._plugins.append(plugin)
        for entry in offered:
            self._entries[entry.kind][entry.name] = entry

    def entries(self, kind: str) -> dict[str, Entry]:
        return dict(sorted(self._entries[kind].items()))

    def load(self, kind: str, name: str) -> Any:
        """The plugin called `name`, or the object that `module:attribute` or `file.py:attribute` names."""
        if entry := self._entries[kind].get(name):
            return entry.load()
        names, head = list(self.entries(kind)), name.partition(":")[0]
        if is_reference(name):
            try:
                return load_reference(name)
            except LoadError:
                raise
            except InputError as error:  # it may be a misspelt `name:text`
                raise InputError(
                    f"{str(error).rstrip('.')}.{suggest(head, names)} "
                    f"The {kind} plugins are {', '.join(names)}."
                ) from error
        broken = "".join(f" The plugin {who} failed to load: {why}." for who, why in self.broken.items())
        raise InputError(
            f"There is no {kind} named {head!r}.{suggest(head, names)} Choose from {', '.join(names)}, "
            f"or give module:attribute or file.py:attribute.{path_hint(name, kind)}{broken}"
        )

    def create(self, kind: str, spec: str) -> Any:
        """Call a plugin: `name:text` passes it the text. An object that is already made is returned."""
        name, colon, text = spec.partition(":")
        named = bool(colon) and name in self._entries[kind]
        made, arguments = self.load(kind, name if named else spec), [text] if named else []
        if not callable(made):
            return made
        try:
            inspect.signature(made).bind(*arguments)
        except TypeError as error:
            remedy = f"Write {name} alone." if named else f"Write {spec}:VALUE."
            raise InputError(f"The {kind} {spec!r} cannot be made: {error}. {remedy}") from error
        return made(*arguments)

    def framework_of(self, agent: object) -> str | None:
        name: str | None = self._manager.hook.tracegym_framework_of(agent=agent)
        return name

    def open_traces(self, path: str) -> "Traces":
        traces: Traces | None = self._manager.hook.tracegym_open_traces(path=path)
        if traces is None:
            raise InputError(f"No plugin can read {path}. Install tracegym again.")
        return traces

    def emit(self, event: str, **arguments: Any) -> None:
        """Call the listeners of an event through pluggy. One that raises is reported, and stops nothing."""
        hook = getattr(self._manager.hook, f"tracegym_{event}")
        try:
            hook(**arguments)
        except Exception as error:  # noqa: BLE001 - an old-style wrapper can force one without raising it
            warn(f"The {event} hook failed: {describe(error)}")


def suggest(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


@cache
def registry() -> Registry:
    """The registry of this process, loaded on first use."""
    return Registry(entry_points(group="tracegym"))
