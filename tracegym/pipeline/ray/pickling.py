"""Packs a runner's benchmark, agent and rewards for the workers, and leaves every model behind."""

import hashlib
import inspect
import io
import os
import pickle
import site
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from ray.cloudpickle import CloudPickler

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError, describe
from tracegym.core.protocols import BasicModel, Model, as_model, unwrapped
from tracegym.core.system.references import FILE_HASH, FILE_MODULES, import_file
from tracegym.pipeline.ray.messages import DriverModel
from tracegym.rollouts.agent_function import AgentFunction
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.usage import AgentUsage


@dataclass(frozen=True)
class Payload:
    """What a batch of episodes shares. It is sent to each worker once."""

    content: bytes
    #: The driver's working folder, and the folders of the user's own on its import path.
    folder: str
    path: Sequence[str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(pickle.dumps(self)).hexdigest()

    def enter(self) -> None:
        """Give this process the driver's working folder and import path."""
        with suppress(OSError):  # a machine without it can still run what is installed there
            os.chdir(self.folder)
        sys.path.extend(each for each in dict.fromkeys(self.path) if each not in sys.path)


def parts_of(runner: Runner) -> tuple[Any, ...]:
    return runner.benchmark, runner.model, runner.adapter, runner.rewards


def pack(runner: Runner) -> tuple[Payload, list[BasicModel]]:
    """The payload of `parts_of(runner)`, and the models that it refers to by their indices."""
    kept = runner.adapter.kept if isinstance(runner.adapter, AgentFunction) else {}
    models: list[BasicModel] = [runner.model, *kept.values()]
    try:
        content = dumps("The episode", parts_of(runner), models)
    except InputError:
        dumps(f"The benchmark {type(runner.benchmark).__name__}", runner.benchmark, models)
        dumps("The agent", runner.adapter, models)
        for name, reward in runner.rewards.items():
            dumps(f"The reward {name}", reward, models)
        raise
    installed = tuple(os.path.join(each, "") for each in (sys.prefix, sys.base_prefix, site.getuserbase()))  # noqa: PTH118
    path = [str(Path(each).absolute()) for each in sys.path if not str(each).startswith(installed)]
    return Payload(content, str(Path.cwd()), path), models


def dumps(what: str, value: object, models: list[BasicModel]) -> bytes:
    """Each model that `value` holds is added to `models`."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.models = models
    try:
        pickler.dump(value)
    except Exception as error:  # the user's objects say how they are pickled
        raise InputError(
            f"{what} cannot be sent to a Ray worker: {_cause(error)}. Make locks, connections and open "
            "files in `open`, inside the function, or at the top of a module that workers can import."
        ) from error
    return file.getvalue()


def loads(content: bytes) -> Any:
    try:
        return pickle.loads(content)
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise InputError(
            f"The Ray worker on {socket.gethostname()} cannot load the episode's code: {_cause(error)}. "
            "Give every machine the driver's packages, and your own files at the same paths."
        ) from error


class _Pickler(CloudPickler):  # type: ignore[misc]
    models: list[BasicModel]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, AgentUsage):
            return AgentUsage, ()
        # The user's code may hold the very object that the runner has wrapped.
        if _is_model(value) or any(value is each or value is unwrapped(each) for each in self.models):
            return self._left_behind(value)
        if isinstance(value, ModuleType) and value.__name__.startswith(FILE_MODULES):
            return _module, (value.__file__, vars(value)[FILE_HASH])
        if callable(value) and str(getattr(value, "__module__", "")).startswith(FILE_MODULES):
            module, name = sys.modules[value.__module__], str(getattr(value, "__qualname__", ""))
            with suppress(AttributeError):
                if _attribute(module, name) is value:
                    return _attribute, (module, name)
        return super().reducer_override(value)

    def _left_behind(self, value: BasicModel) -> Any:
        if not any(value is each for each in self.models):
            self.models.append(value)
        index, model = [value is each for each in self.models].index(True), as_model(value)
        return DriverModel, (index, model.name, model.origin, model.in_process, model.answers_alone)


def _cause(error: BaseException) -> str:
    return describe(error).rstrip(".")


def _is_model(value: object) -> bool:
    """A plugin's model need not subclass anything, so it is known by its shape."""
    if Model in type(value).__mro__:
        return True
    complete = getattr(type(value), "complete", None)
    return (
        inspect.iscoroutinefunction(complete)
        and list(inspect.signature(complete).parameters)[1:] == ["request"]
        and isinstance(getattr(value, "name", None), str)
        and not isinstance(value, Benchmark)
    )


def _attribute(module: ModuleType, name: str) -> Any:
    return reduce(getattr, name.split("."), module)


def _module(path: str, expected: str) -> ModuleType:
    module = import_file(Path(path))
    if vars(module)[FILE_HASH] != expected:
        raise InputError(f"{path} is not as it was when the driver loaded it")
    return module
