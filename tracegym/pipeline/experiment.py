"""One `collect` or `eval` before it starts: its model, its prompt, its episodes, and what identifies them."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tracegym.core.benchmark import Benchmark, fingerprint_of
from tracegym.core.checkpoint import FILE, Checkpoint
from tracegym.core.errors import warn
from tracegym.core.hashing import derive_seed, text_hash, value_hash, weights_hash
from tracegym.core.overlap import Overlap, overlap_of
from tracegym.core.prompts import with_system_prompt
from tracegym.core.protocols import Model, unwrapped
from tracegym.core.specs import ModelSpec, full_model_spec, open_model
from tracegym.core.splits import content_hash, likeness
from tracegym.core.stored import Recordings
from tracegym.core.trajectory import Request, Step, Task
from tracegym.core.verifiers import load_verifier
from tracegym.engine.vllm.checks import check_settings
from tracegym.engine.vllm.sampling import capped, served
from tracegym.evaluation.provenance import PromptSource, Provenance, code_hash, hub_revision, versions
from tracegym.evaluation.results import Unavailable
from tracegym.pipeline.agents import BenchmarkSpec, Setup
from tracegym.pipeline.inputs import hf_name, known_by_name, local_folder, mark_of_model, verifier_of
from tracegym.pipeline.run_settings import (
    FREE_TO_CHANGE,
    CollectSettings,
    EvalSettings,
    SynthSettings,
    deciding,
)
from tracegym.plugins.models.recorded import Answers
from tracegym.recorders.redaction import Redactor
from tracegym.rollouts.agent_function import AgentFunction
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.spending import Budget, Metered, no_price, price_of


@dataclass(frozen=True)
class Job:
    """One attempt at a task."""

    task: Task
    fingerprint: str | None
    attempt: int
    seed: int
    #: Changes with anything in the task that could change the episode or its score.
    key: str
    #: Equal for tasks that are not independent.
    group: str | None


class Experiment:
    """Checks all that it can first. A local model's weights are loaded only if an episode needs them.

    A vLLM server that it starts for them runs until `stack` closes.
    """

    def __init__(
        self,
        spec: BenchmarkSpec,
        setup: Setup,
        model: ModelSpec,
        tasks: Sequence[Task],
        settings: CollectSettings,
        stack: ExitStack,
    ) -> None:
        check_settings(settings)
        settings = settings.model_copy(update={"verifier": verifier_of(setup, settings)})
        self.settings, self.tasks, self._stack = settings, tasks, stack
        self._spec, self._setup, self._model = spec, setup, model
        self._reviewer = settings.reviewer if isinstance(settings, EvalSettings) else None
        if self._reviewer is not None:
            full_model_spec(self._reviewer)
        name = hf_name(model)
        folder = local_folder(name)
        if name:
            setup.check(tasks[0])  # weights are slow to load
        checkpoint = Checkpoint.read(folder) if folder and (folder / FILE).is_file() else None
        source = self._choose_prompt(checkpoint)
        if settings.attempts > 1 and settings.temperature == 0:
            warn(
                "At temperature 0 a task's attempts are nearly all the same. Give --temperature, such as 0.7."
            )
        alone = not settings.keep and self._reviewer is None
        if settings.max_cost is not None and settings.prices is None and name and alone:
            raise no_price(f"hf:{name}")
        #: Held-out tasks of a store that the model was trained on after all, which are not run.
        self.seen: list[Unavailable] = []
        self.overlap = self._check_held_out(checkpoint, name) if checkpoint else None
        seen = {each.task for each in self.seen}
        marks = [(task, fingerprint_of(setup.benchmark, task)) for task in tasks]
        hashes = [value_hash(task.id, content_hash(task), task.choices, mark) for task, mark in marks]
        prompts = [str(setup.benchmark.system_prompt_for(task)) for task in tasks]
        self.jobs = [
            job
            for at, (task, mark) in enumerate(marks)
            if task.id not in seen
            for job in self._attempts(at, task, mark, value_hash(hashes[at], prompts[at], self._hidden(task)))
        ]
        self.model_name = f"hf:{name}" if folder else self._policy.name
        self.benchmark_name, verifier = setup.name, settings.verifier
        stands_in = not folder and getattr(self._policy, "answers_alone", False)
        self.own_agent = isinstance(setup.agent, AgentFunction) and not stands_in
        self.model_text = bool(stands_in) and self._served(self._policy)
        self.left_out = dict(setup.benchmark.left_out) if isinstance(setup.benchmark, Recordings) else {}
        program = isinstance(settings.agent, str) and settings.agent.startswith("cmd:")
        code = {
            "benchmark": setup.benchmark,
            "agent": settings.agent if program else getattr(setup.agent, "function", setup.agent),
            "verifier": verifier and load_verifier(verifier),
            "model": None if folder else unwrapped(self._policy),
        }
        self.provenance = Provenance(
            tasks=value_hash(hashes),
            weights=weights_hash(folder) if folder else None,
            revision=hub_revision(name) if name and not folder else None,
            system_prompt=text_hash("\0".join(prompts) if len(set(prompts)) > 1 else prompts[0]),
            system_prompt_from=source,
            code={part: found for part, made in code.items() if (found := code_hash(made))},
            versions=versions(),
        )

    def identity(self, resume: bool | None) -> str | None:
        """Equal for runs that may share episodes. None where that cannot be known."""
        settings, made = self.settings, self.provenance
        kept = [getattr(each, "model", each) for each in settings.keep]
        kept += filter(None, [self._reviewer])
        if any(not known_by_name(each) and not hasattr(each, "fingerprint") for each in (self._model, *kept)):
            if resume:
                warn(
                    "A model object's weights are not known, so the run starts afresh. Give the model's spec."
                )
            return None
        if not resume and not all(map(known_by_name, (self._spec, settings.agent, settings.verifier))):
            return None
        model = made.weights or (self.model_name, made.revision, getattr(self._policy, "fingerprint", None))
        others = [mark_of_model(each) for each in kept]
        options = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value  # 900.0 is 900
            for name, value in deciding(settings, *FREE_TO_CHANGE).items()
        }
        chosen = type(settings).__name__, self.benchmark_name, options
        return value_hash(chosen, model, others, made.code, made.versions)

    def runner(self, budget: Budget) -> Runner:
        """Loads the models. Those with a price are charged to the budget."""
        settings, policy = self.settings, self._policy
        tags = {"stage": "eval"} if isinstance(settings, EvalSettings) else {}
        if self._reviewer is not None:
            tags["reviewer"] = self._reviewer
        runner = self._setup.runner(policy, temperature=settings.temperature, tags=tags)

        def metered(model: Model) -> Model:
            if price := price_of(model, settings.prices if model.name == policy.name else None):
                return Metered(model, price, budget)
            free = getattr(model, "in_process", False) or (model is policy and hf_name(self._model))
            if budget.cap is not None and not free:
                raise no_price(model.name, kept=model.name != policy.name)
            return model

        if isinstance(agent := runner.adapter, AgentFunction):
            agent = replace(agent, kept={role: metered(model) for role, model in agent.kept.items()})
        model = metered(runner.model)
        if self._reviewer is not None:
            from tracegym.trainers.evolve.reviewer import Revising

            model = Revising(model, metered(open_model(self._reviewer)), settings.timeout)
        if isinstance(settings, SynthSettings):
            model = _Synthetic(model)
        return replace(runner, model=model, adapter=agent)

    @cached_property
    def _policy(self) -> Model:
        if self._model == "expert" and (check := getattr(self._setup.benchmark, "check_expert", None)):
            check()  # a world knows which line of its manifest is at fault
        if self.settings.vllm and (name := hf_name(self._model)):
            policy: Model = self._stack.enter_context(served(name, self.settings))
        else:
            policy = open_model(self._model, self._setup.benchmark)
        own_agent = isinstance(self._setup.agent, AgentFunction)
        if isinstance(policy, Answers) and own_agent and self._served(policy):
            policy = replace(policy, answers_alone=False)
        self._setup.check(self.tasks[0], policy)
        return capped(policy, self.settings)

    def _served(self, policy: Model) -> bool:
        """Whether it repeats runs of the gateway, which saw the model's replies and not the app's answer."""
        found = map(policy.recording, self.tasks) if isinstance(policy, Answers) else ()
        return any(each and each.replies for each in found)

    def _choose_prompt(self, checkpoint: Checkpoint | None) -> PromptSource:
        given = self.settings.system_prompt
        evolved = checkpoint.system_prompt if checkpoint and self.settings.evolved_prompt else None
        if (text := evolved if given is None else given) is None:
            return "benchmark"
        self._setup.benchmark = with_system_prompt(self._setup.benchmark, text)
        return "checkpoint" if given is None else "option"

    def _check_held_out(self, checkpoint: Checkpoint, name: str | None) -> Overlap | None:
        benchmark = self._setup.benchmark
        if held_out := isinstance(benchmark, Recordings) and self.settings.split != "train":
            # A checkpoint that was trained on every recorded task has none held out to be measured on.
            for warning in {
                stage.data["warning"] for stage in checkpoint.recipe if stage.data.get("warning")
            }:
                warn(f"{name}: {warning}")
        if not isinstance(self.settings, EvalSettings):
            return None
        redact = Redactor().value if held_out else None
        overlap = overlap_of(checkpoint, self.tasks, benchmark, self.settings.seed, redact)
        if overlap and held_out and len(overlap.tasks) < len(self.tasks):
            reason = "It, or a repeat of it, is in the model's training data."
            self.seen = [Unavailable(task=id, reason=reason) for id in overlap.tasks]
        elif overlap and overlap.tasks:
            warn(
                f"{len(overlap.tasks)} of the {len(self.tasks)} tasks, such as {overlap.tasks[0]!r}, "
                f"are in the training data of {name} ({', '.join(overlap.stages)}). Its rate may be too high."
            )
        return overlap

    def _attempts(self, at: int, task: Task, fingerprint: str | None, content: str) -> list[Job]:
        seed, attempts = self.settings.seed, range(self.settings.attempts)
        seeds = [derive_seed(seed, at, attempt) if attempt else derive_seed(seed, at) for attempt in attempts]
        # With no state and no files, the prompt is all that there is to a task.
        known = fingerprint or type(self._setup.benchmark).open is Benchmark.open
        alike = task.group or (known and (likeness(task), fingerprint))
        group = value_hash(alike)[:16] if alike else None
        return [
            Job(task, fingerprint, n, each, value_hash(content, each)[:32], group)
            for n, each in enumerate(seeds)
        ]

    def _hidden(self, task: Task) -> list[object]:
        """What decides a task's episodes besides its text and files."""
        benchmark = self._setup.benchmark
        hidden: list[object] = [task.family, task.difficulty]
        with suppress(Exception):  # the benchmark's code, whose faults the episode will report
            hidden += [result.content for result in benchmark.recorded_results(task)]
            hidden.append(None if inspect.iscoroutinefunction(benchmark.label) else benchmark.label(task))
        return hidden


class _Synthetic:
    """A teacher whose runs have the origin `synthetic`."""

    origin = "synthetic"

    def __init__(self, model: Model) -> None:
        self._model, self.name = model, model.name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def complete(self, request: Request) -> Step:
        return await self._model.complete(request)
