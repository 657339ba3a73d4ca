"""From the flags that `collect`, `eval` and GRPO share to a runner."""

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, field_serializer, field_validator

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError
from tracegym.core.protocols import Adapter, Model
from tracegym.core.settings import SamplerSettings
from tracegym.core.specs import ModelSpec, full_model_spec, open_adapter, open_benchmark, open_model
from tracegym.core.system.references import name_of
from tracegym.core.trajectory import Task
from tracegym.core.verifiers import with_verifier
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
        pairs = [str(each).partition("=")[::2] for each in _several(given)]
    kept: dict[str, _Kept] = {}
    for role, model in pairs:
        role = str(role).strip()
        name = model.name if hasattr(model, "complete") else str(model or "").strip()
        if not role or not name:
            raise ValueError("write ROLE=SPEC, as in reviewer=litellm:openai/gpt-4o")
        if role in kept:
            raise ValueError(f"the role {role} is named twice")
        entry = kept[role] = _Kept(f"{role}={name}")
        entry.role, entry.model = role, name if isinstance(model, str) else model
    return list(kept.values())


def _several(given: Any) -> Any:
    return [] if given is None else [given] if isinstance(given, str | int) else given


class AgentSettings(SamplerSettings, Limits):
    """How episodes are run, under `collect`, `evaluate` and GRPO alike."""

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

    @field_validator("difficulty", "live_tools", "allow_host", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return _several(given)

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
    def limits(self) -> Limits:
        return Limits(**self.model_dump(include=set(Limits.model_fields), exclude_none=True))


def _open_agent(spec: str | Callable[..., Any]) -> Adapter | AgentFunction:
    if not isinstance(spec, str) or not spec.startswith("cmd:"):
        return open_agent(spec)
    from tracegym.adapters.command import Program
    from tracegym.adapters.command.process import Command
    from tracegym.adapters.http import needing_extra

    command = Command(spec.removeprefix("cmd:"))
    with needing_extra("A cmd: agent"):
        from tracegym.adapters.command.hosting import hosted
    return Program(command, textwrap.shorten(spec, 120, placeholder=" ..."), host=hosted)


class Setup:
    """Checks all that it can at once. Models are opened only by `runner`."""

    def __init__(self, benchmark: BenchmarkSpec, settings: AgentSettings, *, training: bool = False) -> None:
        if settings.ray is not None:
            check_ray(settings.ray)
        # First, so that the threads of a module that also holds the benchmark are known as the agent's.
        self.agent = _open_agent(settings.agent)
        self.benchmark = open_benchmark(benchmark, settings.sandbox)
        self.name = benchmark if isinstance(benchmark, str) else type(self.benchmark).__name__
        if settings.verifier is not None:
            self.benchmark = with_verifier(self.benchmark, settings.verifier)
        self._settings = settings.on(self.benchmark)
        self._kept = {each.role: each.model for each in settings.keep if isinstance(each, _Kept)}
        if isinstance(self.agent, AgentFunction):
            self.agent = replace(self.agent, live_tools=settings.live_tools, training=training)
        elif self._kept or settings.live_tools:
            flag, what = ("--keep", "roles") if self._kept else ("--live-tools", "tools of yours")
            raise InputError(
                f"{flag} needs --agent module:function or cmd:PROGRAM. A stock agent has no {what}."
            )
        for model in self._kept.values():
            if isinstance(model, str):
                full_model_spec(model)

    def check(self, task: Task, model: object = None) -> None:
        """Refuse an agent that cannot play, or cannot be held to its fence, before a model is loaded."""
        if getattr(model, "answers_alone", False):
            return
        if not isinstance(self.agent, AgentFunction):
            self.benchmark.recorded_tools(task)
        elif check_fence := getattr(self.agent.function, "check_fence", None):
            check_fence(Allowed(self._settings.allow_host))

    def runner(self, model: Model, **fields: Any) -> Runner:
        """`fields` are the Runner's others."""
        agent = open_adapter("plain") if getattr(model, "answers_alone", False) else self.agent
        if isinstance(agent, AgentFunction):
            specs = {spec for spec in self._kept.values() if isinstance(spec, str)}
            shared = {spec: open_model(spec, self.benchmark) for spec in specs}
            kept = {
                role: shared[spec] if isinstance(spec, str) else open_model(spec, self.benchmark)
                for role, spec in self._kept.items()
            }
            agent = replace(agent, kept=kept)
        fields["allowed"] = Allowed(self._settings.allow_host, self._settings.allow_programs)
        if self._settings.ray is not None:
            from tracegym.pipeline.ray.driver import RayEpisodes

            fields["elsewhere"] = RayEpisodes(self._settings.ray)
        limits, concurrency = self._settings.limits, self._settings.concurrency
        return Runner(self.benchmark, model, agent, limits=limits, concurrency=concurrency, **fields)
