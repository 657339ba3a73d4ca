"""From the options of every stage that runs an agent to a `Runner`."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, field_serializer, field_validator

from tracegym.adapters.command import open_program
from tracegym.core.benchmark import Benchmark, draw_tasks
from tracegym.core.errors import InputError, about, warn
from tracegym.core.noun import Settings
from tracegym.core.protocols import Adapter, Model, as_model
from tracegym.core.settings import RoundSettings, SamplerSettings
from tracegym.core.specs import ModelSpec, full_model_spec, open_adapter, open_benchmark, open_model
from tracegym.core.stored import RecordedCalls, Recordings
from tracegym.core.system.references import name_of
from tracegym.core.trajectory import Task
from tracegym.core.verifiers import load_verifier, with_verifier
from tracegym.engine.vllm.checks import check_settings
from tracegym.pipeline.ray import check_ray
from tracegym.rollouts.agent_function import AgentFunction, open_agent
from tracegym.rollouts.fence import Allowed, parse_host
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.session import Limits

BenchmarkSpec = str | Benchmark | type[Benchmark]


class _Kept(str):
    """`ROLE=SPEC`, which still holds the model if Python code gave an object."""

    role: str
    model: ModelSpec


def _kept_roles(given: Any) -> list[_Kept]:
    pairs: list[tuple[Any, Any]]
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [str(each).partition("=")[::2] for each in given]
    kept: dict[str, _Kept] = {}
    for role, model in pairs:
        role = str(role).strip()
        name = (
            str(model or "").strip() if isinstance(model, str | os.PathLike | None) else as_model(model).name
        )
        if not role or not name:
            raise ValueError("write ROLE=SPEC, as in reviewer=litellm:openai/gpt-4o")
        if role in kept:
            raise ValueError(f"the role {role} is named twice")
        entry = kept[role] = _Kept(f"{role}={name}")
        entry.role, entry.model = role, name if isinstance(model, str) else model
    return list(kept.values())


class AgentSettings(SamplerSettings, Limits):
    """How episodes are run, in every stage that runs an agent."""

    max_turns: int | None = Field(  # type: ignore[assignment]
        default=None,
        ge=1,
        description="Model calls in an episode, of all roles. Left out: 12, or the benchmark's.",
    )
    agent: str | Callable[..., Any] = Field(
        default="plain",
        description="plain, langchain, autogen, strands, a plugin, your module:function, "
        'or any program, as in "cmd:node agent.mjs".',
    )
    keep: Annotated[list[str], PlainValidator(_kept_roles)] = Field(
        default=[],
        description="ROLE=SPEC: this role of your agent stays on another model. May be repeated.",
    )
    live_tools: list[str] = Field(
        default=[], description="Your own tools that may really run, with commas between. May be repeated."
    )
    allow_host: list[str] = Field(
        default=[],
        description="HOST or HOST:PORT that your agent may reach, or * for any. May be repeated.",
    )
    allow_programs: bool = Field(
        default=False, description="Let your agent function start programs, which may then reach any server."
    )
    verifier: str | Callable[..., Any] | None = Field(
        default=None, description="module:function of (task, answer, label). Replaces the benchmark's."
    )
    sandbox: str | None = Field(default=None, description="Replaces the benchmark's own sandbox.")
    difficulty: list[int] = Field(default=[], description="Only tasks of this tier. May be repeated.")

    @field_validator("live_tools", "allow_host")
    @classmethod
    def _split(cls, given: list[str]) -> list[str]:
        return list(dict.fromkeys(name for each in given for name in each.replace(",", " ").split()))

    @field_validator("allow_host")
    @classmethod
    def _hosts(cls, given: list[str]) -> list[str]:
        for each in given:
            parse_host(each)
        return given

    @field_serializer("agent", "verifier")
    def _named(self, given: Any) -> str | None:
        return given if given is None or isinstance(given, str) else name_of(given)

    @field_serializer("keep")
    def _as_text(self, given: list[str]) -> list[str]:
        return [str(each) for each in given]

    def on(self, benchmark: Benchmark) -> Self:
        """With the benchmark's own limit, where none was given."""
        return self.model_copy(update={"max_turns": self.max_turns or benchmark.max_turns})

    @property
    def training(self) -> RoundSettings | None:
        """The settings as a trainer's, in a stage that trains on its episodes."""
        return self if isinstance(self, RoundSettings) else None

    @property
    def limits(self) -> Limits:
        return Limits(**{name: value for name, value in self if name in Limits.model_fields and value})


class PriceSettings(Settings):
    input_price: float | None = Field(
        default=None,
        ge=0,
        description="The paid model's dollars for a million input tokens. Left out: litellm's.",
    )
    output_price: float | None = Field(default=None, ge=0, description="The same for output tokens.")

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**values)
        if (self.input_price is None) != (self.output_price is None):
            raise InputError("Give both --input-price and --output-price, in dollars for a million tokens.")

    @property
    def prices(self) -> tuple[float, float] | None:
        if self.input_price is None or self.output_price is None:
            return None
        return self.input_price, self.output_price


class SpendingSettings(PriceSettings):
    max_cost: float | None = Field(
        default=None, gt=0, description="Stop at this many dollars, counted over all sittings of the run."
    )


def _open_agent(spec: str | Callable[..., Any]) -> Adapter | AgentFunction:
    return open_program(spec) if isinstance(spec, str) and spec.startswith("cmd:") else open_agent(spec)


class Setup:
    """A benchmark and the agent that plays it, checked at once. Weights are loaded only by `runner`."""

    def __init__(self, benchmark: BenchmarkSpec, settings: AgentSettings, student: str | None = None) -> None:
        """`student` is the local model that plays. On recorded calls, its own replies are left out."""
        with about("vllm"):
            check_settings(settings, settings.training)
        if settings.ray is not None:
            check_ray(settings.ray)
        # First, so that the threads of a module that also holds the benchmark are known as the agent's.
        with about("agent"):
            self.agent = _open_agent(settings.agent)
        self.benchmark = open_benchmark(benchmark, settings.sandbox)
        self.name = benchmark if isinstance(benchmark, str) else type(self.benchmark).__name__
        if settings.verifier is not None:
            with about("verifier"):
                self.benchmark = with_verifier(self.benchmark, settings.verifier)
        if isinstance(self.benchmark, RecordedCalls):
            if isinstance(self.agent, AgentFunction):
                with about("agent"):
                    raise InputError(
                        "steps: puts recorded requests to the model, and runs no agent. Leave it out."
                    )
            if student:
                self.benchmark = self.benchmark.for_student(student)
        of_store = self.benchmark.verifier if isinstance(self.benchmark, Recordings | RecordedCalls) else None
        #: The one that was given, or else named for the store. None for the benchmark's own.
        self.verifier = settings.verifier or of_store
        self._settings = settings.on(self.benchmark)
        self.kept = {each.role: each.model for each in settings.keep if isinstance(each, _Kept)}
        if isinstance(self.agent, AgentFunction):
            self.agent = replace(self.agent, live_tools=settings.live_tools, training=bool(settings.training))
        elif self.kept or settings.live_tools:
            flag, what = ("--keep", "roles") if self.kept else ("--live-tools", "tools of yours")
            raise InputError(
                f"{flag} needs --agent module:function or cmd:PROGRAM. A stock agent has no {what}."
            )
        for model in self.kept.values():
            if isinstance(model, str):
                full_model_spec(model)

    @property
    def code(self) -> dict[str, object]:
        """What the user may have written, for `code_hash`."""
        agent: object = self._settings.agent
        if not (isinstance(agent, str) and agent.startswith("cmd:")):
            agent = self.agent.function if isinstance(self.agent, AgentFunction) else self.agent
        verifier = load_verifier(self.verifier) if self.verifier else None
        return {"benchmark": self.benchmark, "agent": agent, "verifier": verifier}

    def check(self, task: Task, model: Model | None = None) -> None:
        """Refuse an agent that cannot play, or cannot be held to its fence, before a model is loaded."""
        if model and model.answers_alone:
            return
        if not isinstance(self.agent, AgentFunction):
            self.benchmark.recorded_tools(task)
        else:
            self.agent.check_fence(Allowed(self._settings.allow_host))

    def runner(self, model: Model, **fields: Any) -> Runner:
        """`fields` are the Runner's others."""
        if self._settings.context:
            model = model.within(self._settings.context)
        agent = open_adapter("plain") if model.answers_alone else self.agent
        if isinstance(agent, AgentFunction):
            specs = {spec for spec in self.kept.values() if isinstance(spec, str)}
            shared = {spec: open_model(spec, self.benchmark) for spec in specs}
            kept = {
                role: shared[spec] if isinstance(spec, str) else open_model(spec, self.benchmark)
                for role, spec in self.kept.items()
            }
            agent = replace(agent, kept=kept)
        fields["allowed"] = Allowed(self._settings.allow_host, self._settings.allow_programs)
        if self._settings.ray is not None:
            from tracegym.pipeline.ray.driver import RayEpisodes

            fields["executor"] = RayEpisodes(self._settings.ray)
        limits, concurrency = self._settings.limits.for_model(model), self._settings.concurrency
        return Runner(self.benchmark, model, agent, limits=limits, concurrency=concurrency, **fields)


def first_tasks(
    benchmark: Benchmark,
    count: int | None,
    split: str,
    seed: int,
    tiers: Collection[int],
    on_unavailable: Callable[[Task, str], None] | None = None,
) -> list[Task]:
    """The first that can run here. With no count, all of them."""
    tasks = list(islice(draw_tasks(benchmark, split, seed, tiers, on_unavailable=on_unavailable), count))
    if count is not None and len(tasks) < count:
        warn(f"The {split} split has only {len(tasks)} of the {count} tasks asked for.")
    return tasks
