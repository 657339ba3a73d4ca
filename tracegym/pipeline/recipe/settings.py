"""What a recipe may say, and how its file is read."""

import os
import re
import shlex
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, field_validator

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError
from tracegym.core.noun import Settings
from tracegym.core.readers.documents import Document, read_yaml
from tracegym.core.registry import registry
from tracegym.core.settings import DAggerSettings, GRPOSettings, SFTSettings, TrainSettings
from tracegym.pipeline.agents import AgentSettings
from tracegym.pipeline.evolve import EvolveSettings
from tracegym.pipeline.run_settings import SpendingSettings
from tracegym.pipeline.running import CollectSettings, EvalSettings

S = TypeVar("S", bound=Settings)
_TRACES, _TEST_TASKS = 384, 200
_OFF, _ON = ("false", "no", "off", "none", "skip"), ("true", "yes", "on")
#: Keys whose values may name a file. A bare name is a path only for the first kind; for the rest, a plugin.
_PATHS, _SPECS = (
    ("model", "teacher", "reviewer", "store"),
    ("benchmark", "agent", "verifier", "trainer", "sandbox"),
)


class Collect(CollectSettings):
    model: str = Field(default="expert", description="The teacher: any model spec.")
    benchmark: str | None = Field(default=None, description="Another one than the recipe's, such as a world.")
    tasks: int | None = Field(default=None, ge=1, description="Left out: 384, or a finite split whole.")

    def count(self, benchmark: Benchmark) -> int | None:
        return self.tasks or (None if benchmark.ends(self.split) else _TRACES)


class SFT(SFTSettings):
    store: str | None = Field(default=None, description="Traces that you have, in place of `collect`.")
    trainer: str = Field(default="sft", description="A trainer plugin.")


class DAgger(DAggerSettings, SpendingSettings, AgentSettings):
    teacher: str | None = Field(default=None, description="Any model spec. Left out: the `model` of collect.")


class GRPO(GRPOSettings, AgentSettings):
    rewards: dict[str, Any] = Field(
        default={"composite": None}, description="Names, with weights or options."
    )
    curriculum: Literal["none", "fixed", "adaptive"] = "adaptive"
    validation_tasks: int = Field(default=32, ge=0, description="The best weights on these are kept.")
    trainer: str = Field(default="grpo", description="A trainer plugin.")

    @field_validator("rewards", mode="before")
    @classmethod
    def _names_alone(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return given
        named: dict[str, Any] = {}
        for each in given if isinstance(given, list | tuple) else str(given).split(","):
            named |= each if isinstance(each, dict) else {str(each).strip(): None}
        return named

    def __init__(self, /, **values: Any) -> None:
        if values.get("stages") and values.setdefault("curriculum", "fixed") == "none":
            raise InputError("stages are for a fixed curriculum, so leave out one of the two.")
        super().__init__(**values)


class Eval(EvalSettings):
    tasks: int | None = Field(default=None, ge=1, description="Left out: 200, or a finite split whole.")

    def count(self, benchmark: Benchmark) -> int | None:
        return self.tasks or (None if benchmark.ends(self.split) else _TEST_TASKS)


class Recipe(AgentSettings):
    """The keys of `AgentSettings` hold for every stage, unless its section gives its own."""

    model: str = Field(description="The Hugging Face id or folder to start from.")
    benchmark: str = Field(description="As for --benchmark.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds the tasks, the weights and the samples.")
    deterministic: bool = Field(default=False, description="The same weights to the bit, and slower.")
    gpus: int = TrainSettings.model_fields["gpus"]  # type: ignore[assignment]
    parallel: Literal["ddp", "fsdp"] = TrainSettings.model_fields["parallel"]  # type: ignore[assignment]
    qlora: bool = TrainSettings.model_fields["qlora"]  # type: ignore[assignment]
    log: list[Literal["tensorboard", "wandb"]] = Field(default=[], description="Also send metrics here.")
    collect: Collect = Collect()
    sft: SFT | None = SFT()
    dagger: DAgger | None = None
    grpo: GRPO | None = GRPO()
    evolve: EvolveSettings | None = None
    eval: Eval = Eval()

    @field_validator("sft", "dagger", "grpo", "evolve", mode="before")
    @classmethod
    def _on_or_off(cls, given: Any) -> Any:
        word = str(given).strip().lower()
        return None if word in _OFF else {} if word in _ON else given

    @field_validator("log", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        if str(given).strip().lower() in _OFF:
            return []
        return given.replace(",", " ").split() if isinstance(given, str) else given

    def options(self, section: Settings) -> dict[str, Any]:
        """The keyword arguments of a section's function: the section's own keys win over the recipe's."""
        fields = type(section).model_fields
        shared = {
            *AgentSettings.model_fields,
            "seed",
            "deterministic",
            "gpus",
            "parallel",
            "qlora",
        } & fields.keys()
        if isinstance(section, SFT):
            shared -= {"agent"}  # there it names a role in the traces
        inherited = {name: getattr(self, name) for name in shared - section.model_fields_set}
        if self.deterministic and "concurrency" in fields:
            inherited["concurrency"] = 1
        if isinstance(section, DAgger) and section.teacher is None:
            inherited["teacher"] = self.collect.model
            inherited["teacher_prompt"] = section.teacher_prompt or self.collect.system_prompt
            if section.prices is None:
                inherited |= self.collect.model_dump(include={"input_price", "output_price"})
        return dict(section) | inherited

    @property
    def trainings(self) -> dict[str, SFT | DAgger | GRPO]:
        """The sections that change the weights, in the order that they run."""
        sections = {"sft": self.sft, "dagger": self.dagger, "grpo": self.grpo}
        return {name: section for name, section in sections.items() if section}

    def narrowed(self, section: Settings, kind: type[S]) -> S:
        """Those of the section's options that `kind` has."""
        return kind(**{key: each for key, each in self.options(section).items() if key in kind.model_fields})

    @property
    def own_traces(self) -> str | None:
        """The store that SFT learns from, when the run collects none."""
        if not self.sft or self.sft.store:
            return self.sft.store if self.sft else None
        kind, _, path = self.benchmark.partition(":")
        return path if kind == "store" and not self.collect.model_fields_set else None


def read_recipe(path: str | os.PathLike[str]) -> tuple[Recipe, Document]:
    document = read_yaml(path)
    document.value = _beside(Path(path).expanduser().resolve().parent, document.value)
    return document.parse(Recipe), document


def _beside(folder: Path, value: Any, key: str = "") -> Any:
    """A relative path means the file beside the recipe if there is one, and else the working folder's."""
    if isinstance(value, dict):
        return {
            _located(folder, name, False) if key == "rewards" else name: _beside(folder, each, name.lower())
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [_beside(folder, each, key) for each in value]
    if isinstance(value, str) and key == "rewards":
        names = [_located(folder, each.strip(), False) for each in value.split(",")]
        return names if len(names) > 1 else names[0]
    if isinstance(value, str) and key in (*_PATHS, *_SPECS):
        return _located(folder, value.strip(), key in _PATHS)
    return value


def _located(folder: Path, spec: str, bare: bool) -> str:
    def found(path: str) -> str:
        return str(folder / path) if path and os.path.lexists(folder / path) else path

    kind, colon, rest = spec.partition(":")
    if kind.endswith(".py") or (bare and not colon and spec not in registry().entries("model")):
        return found(kind) + colon + rest
    if kind == "cmd":
        try:
            words = shlex.split(rest)
        except ValueError:
            return spec  # `cmd:` itself says what is wrong
        located = [found(word) if Path(word).suffix else word for word in words]
        return spec if located == words else f"cmd:{shlex.join(located)}"
    plugins = (name for each in ("benchmark", "model", "reward") for name in registry().entries(each))
    if kind in ("minictf", "gym", "litellm") or kind not in plugins:  # as in module:function
        return spec
    path = rest if found(rest) != rest else re.split(r",|@\w+$", rest)[0]
    return kind + colon + found(path) + rest.removeprefix(path)
