"""What a recipe may say, and how its file is read.

A section is its stage's options, and what the stage's command takes besides, such as a teacher.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, field_validator, model_validator

from tracegym.core.errors import InputError
from tracegym.core.noun import Settings
from tracegym.core.readers.documents import Document, read_yaml
from tracegym.core.registry import registry
from tracegym.core.settings import TrainSettings
from tracegym.pipeline.agents import AgentSettings, PriceSettings
from tracegym.pipeline.calibrate import Promise
from tracegym.pipeline.collect import CollectOptions
from tracegym.pipeline.dagger import DAggerOptions
from tracegym.pipeline.destinations import RedactionSettings
from tracegym.pipeline.evaluate import EvalOptions
from tracegym.pipeline.evolve import EvolveOptions
from tracegym.pipeline.grpo import GRPOOptions
from tracegym.pipeline.sft import SFTOptions

S = TypeVar("S", bound=Settings)
#: In the order that they run.
SECTIONS = ("collect", "sft", "dagger", "grpo", "evolve", "eval")
DEMO = Path(__file__).with_name("demo.yaml")
_INHERITED = {*AgentSettings.model_fields, "seed", "deterministic", "gpus", "parallel", "qlora"}
#: Flags that errors name, which in a recipe are keys.
_FLAG = re.compile(r"--(max-cost|input-price|output-price|episodes)\b")
_OFF, _ON = ("false", "no", "off", "none", "skip"), ("true", "yes", "on")
#: Keys whose values may name a file. A bare name is a path only for the first kind; for the rest, a plugin.
_PATHS, _SPECS = (
    ("model", "teacher", "reviewer", "store"),
    ("benchmark", "agent", "verifier", "trainer", "sandbox"),
)


class Collect(CollectOptions):
    model: str = Field(default="expert", description="The teacher: any model spec.")
    benchmark: str | None = Field(default=None, description="Another one than the recipe's, such as a world.")
    tasks: int | None = Field(default=None, ge=1, description="Left out: 384, or a finite split whole.")
    USUAL_TASKS = 384


class SFT(SFTOptions):
    store: str | None = Field(default=None, description="Traces that you have, in place of `collect`.")


class DAgger(DAggerOptions):
    teacher: str | None = Field(default=None, description="Any model spec. Left out: the `model` of collect.")


class Evolve(EvolveOptions):
    reviewer: str = Field(description="The model that writes prompts: any model spec.")


class Eval(EvalOptions):
    tasks: int | None = Field(default=None, ge=1, description="Left out: 200, or a finite split whole.")
    USUAL_TASKS = 200


class Calibrate(PriceSettings, Promise):
    """For `steps:` alone. The prices are the recorded model's."""


class Recipe(AgentSettings):
    """The keys of `AgentSettings` hold for every stage, unless its section gives its own."""

    model: str = Field(description="The Hugging Face id or folder to start from.")
    benchmark: str = Field(description="As for --benchmark.")
    description: str = Field(default="", description="What the task is, in a sentence, for the report.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds the tasks, the weights and the samples.")
    deterministic: bool = Field(default=False, description="The same weights to the bit, and slower.")
    gpus: int = TrainSettings.model_fields["gpus"]  # type: ignore[assignment]
    parallel: Literal["ddp", "fsdp"] = TrainSettings.model_fields["parallel"]  # type: ignore[assignment]
    qlora: bool = TrainSettings.model_fields["qlora"]  # type: ignore[assignment]
    log: list[Literal["tensorboard", "wandb"]] = Field(default=[], description="Also send metrics here.")
    collect: Collect = Collect()
    sft: SFT | None = SFT()
    dagger: DAgger | None = None
    grpo: GRPOOptions | None = GRPOOptions()
    evolve: Evolve | None = None
    eval: Eval = Eval()
    calibrate: Calibrate = Calibrate()

    @model_validator(mode="before")
    @classmethod
    def _imitation_is_enough(cls, given: Any) -> Any:
        """A recorded call's reward says no more than its reference, which SFT has learnt already."""
        imitates = str(given.get("sft", "on")).strip().lower() not in _OFF
        return {"grpo": None} | given if imitates and _recorded_calls(given.get("benchmark")) else given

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

    def options(self, section: S) -> S:
        """The section with the recipe's keys, where it has none of its own."""
        inherited = {name: getattr(self, name) for name in self.inherited(section)}
        if self.deterministic and isinstance(section, AgentSettings):
            inherited["concurrency"] = 1
        if isinstance(section, RedactionSettings):
            inherited |= self.redaction
        if isinstance(section, DAgger) and section.teacher is None:
            inherited["teacher"] = self.collect.model
            inherited["teacher_prompt"] = section.teacher_prompt or self.collect.system_prompt
            if section.prices is None:
                inherited |= self.collect.model_dump(include={"input_price", "output_price"})
        return type(section)(**dict(section) | inherited)

    def inherited(self, section: Settings) -> set[str]:
        shared = (_INHERITED & type(section).model_fields.keys()) - section.model_fields_set
        # For SFT, `agent` names a role in the traces.
        return shared - {"agent"} if isinstance(section, SFT) else shared

    @property
    def redaction(self) -> dict[str, Any]:
        """What one section redacts, all do, since they share a store."""
        sections = [each for name in SECTIONS if isinstance(each := getattr(self, name), RedactionSettings)]
        patterns = dict.fromkeys(pattern for each in sections for pattern in each.redact_pattern)
        return {"redact": any(each.redact for each in sections), "redact_pattern": [*patterns]}

    @property
    def sections(self) -> dict[str, Settings]:
        """Those that are on, in the order that they run."""
        off = () if self.sft and not self.own_traces else ("collect",)
        return {name: section for name in SECTIONS if name not in off and (section := getattr(self, name))}

    @property
    def trainings(self) -> dict[str, SFT | DAgger | GRPOOptions]:
        """The sections that change the weights."""
        sections = {"sft": self.sft, "dagger": self.dagger, "grpo": self.grpo}
        return {name: section for name, section in sections.items() if section}

    @property
    def swaps(self) -> bool:
        """Whether it learns a store's recorded calls, to take them over from the recorded model."""
        return _recorded_calls(self.benchmark)

    @property
    def own_traces(self) -> str | None:
        """The store that SFT learns from, when the run collects none."""
        if not self.sft or self.sft.store:
            return self.sft.store if self.sft else None
        kind, _, path = self.benchmark.partition(":")
        return path if kind in ("store", "steps") and not self.collect.model_fields_set else None


def _recorded_calls(benchmark: object) -> bool:
    return str(benchmark).strip().startswith("steps:")


RecipeSpec = str | os.PathLike[str] | Mapping[str, Any] | Recipe


def read_recipe(given: RecipeSpec) -> tuple[Recipe, Document | None]:
    """The document is None for a recipe that was not given as a file."""
    try:
        if not isinstance(given, str | os.PathLike):
            return given if isinstance(given, Recipe) else Recipe(**given), None
        document = read_yaml(given)
        document.value = _beside(Path(given).expanduser().resolve().parent, document.value)
        return document.parse(Recipe), document
    except InputError as error:
        error.args = (_in_keys(error),)
        raise


def _in_keys(error: InputError) -> str:
    """A section's checks name its options as the command's flags."""
    return _FLAG.sub(lambda flag: flag[1].replace("-", "_"), str(error))


@contextmanager
def locating_faults(recipe: Recipe, document: Document | None) -> Iterator[None]:
    """Gives an InputError that is about a key the key's name, and its line in the recipe's file."""
    try:
        yield
    except InputError as error:
        if not (keys := error.keys):
            raise
        if keys[0] in SECTIONS and len(keys) > 1 and keys[1] in recipe.inherited(getattr(recipe, keys[0])):
            keys = keys[1:] if keys[1] in recipe.model_fields_set else keys[:1]
        problem = _in_keys(error)
        if document:
            raise document.fault(keys, problem) from None
        raise InputError(f"{'.'.join(keys)}: {problem}") from None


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
