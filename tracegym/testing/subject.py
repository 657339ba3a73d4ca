"""Finds the plugin to check, and its kind."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError
from tracegym.core.noun import Settings
from tracegym.core.registry import KINDS, registry, suggest
from tracegym.core.system.references import LoadError, is_reference, load_reference, path_hint

_TAKE_TEXT = ("benchmark", "model", "recorder", "reward")
#: A method by which each kind is known, the most telling first.
_METHODS = {
    "adapter": ["agent"],
    "recorder": ["episode_end"],
    "model": ["complete", "for_benchmark"],
    "format": ["detect", "write"],
    "sandbox": ["run"],
}


class CheckSettings(Settings):
    tasks: int = Field(
        default=50, ge=1, le=10_000, description="Tasks of each split to run. Ten times as many are listed."
    )
    seed: int = Field(default=0, description="Seeds the tasks.")
    sandbox: str | None = Field(default=None, description="Replaces a benchmark's own sandbox.")
    benchmark: str | None = Field(default=None, description="For a model that needs one, as `recorded` does.")
    sample: str | None = Field(default=None, description="For a format: a JSON or JSONL file that is in it.")
    timeout: float = Field(default=600, gt=0, le=1e6, description="Seconds for each check.")


@dataclass(frozen=True)
class Subject:
    kind: str
    #: As it was given: a spec, or the object.
    plugin: Any
    settings: CheckSettings
    #: A folder that is removed after the checks.
    scratch: Path = Path()

    @property
    def argument(self) -> str | None:
        """The text of `name:text`."""
        name, colon, text = self.plugin.partition(":") if isinstance(self.plugin, str) else ("", "", "")
        return text if colon and name in registry().entries(self.kind) else None

    def load(self) -> Any:
        """The plugin itself, not yet called."""
        if not isinstance(self.plugin, str):
            return self.plugin
        return registry().load(self.kind, self.plugin if self.argument is None else self.plugin.split(":")[0])

    def instance(self) -> Any:
        """For a kind that is offered as an object, or as a class that takes no arguments."""
        return made() if isinstance(made := self.load(), type) else made


def subjects_of(plugin: Any, kind: str | None, settings: CheckSettings) -> list[Subject]:
    if kind is not None and kind not in KINDS:
        raise InputError(f"There is no kind of plugin called {kind!r}. Choose from {', '.join(KINDS)}.")
    if not isinstance(plugin, str):
        return [Subject(kind or _kind_of(plugin, repr(plugin)), plugin, settings)]
    name, colon, _ = plugin.partition(":")
    among = [kind] if kind else list(KINDS)
    if kinds := [each for each in among if name in registry().entries(each)]:
        if colon and not (kinds := [each for each in kinds if each in _TAKE_TEXT]):
            raise InputError(f"The plugin {name} takes nothing after a colon. Write {name} alone.")
        return [Subject(each, plugin, settings) for each in kinds]
    if is_reference(plugin):
        target = load_reference(plugin)
        return [Subject(kind or _kind_of(target, plugin), plugin, settings)]
    for who, why in registry().broken.items():
        if name in who.removesuffix(")").split(" ("):
            raise LoadError(f"The plugin {who} failed to load: {why}")
    guess = suggest(name, [known for each in among for known in registry().entries(each)])
    raise InputError(
        f"There is no {kind or 'plugin'} named {name!r}.{guess} `tracegym plugins list` shows those that are "
        f"installed. For another, give module:attribute or file.py:attribute.{path_hint(plugin, kind)}"
    )


def _kind_of(target: Any, name: str) -> str:
    if isinstance(target, Benchmark) or all(hasattr(target, each) for each in ("tasks", "verify")):
        return "benchmark"
    for kind, methods in _METHODS.items():
        if any(callable(getattr(target, method, None)) for method in methods):
            return kind
    if inspect.isfunction(function := target.__call__ if isinstance(target, type) else target):
        parameters = inspect.signature(function).parameters
        if parameters.keys() & {"policy", "trajectory"}:
            return "trainer" if "policy" in parameters else "reward"
    raise InputError(f"Cannot tell what kind of plugin {name} is. Give --kind, one of {', '.join(KINDS)}.")
