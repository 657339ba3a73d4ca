"""Runs a model on a split's tasks: the work that `collect`, `synth` and `eval` share."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from tracegym.core.benchmark import Benchmark, draw_tasks, fingerprint_of
from tracegym.core.checkpoint import FILE, Checkpoint
from tracegym.core.episode import StoreSpec
from tracegym.core.errors import InputError, TracegymError, describe, warn
from tracegym.core.hashing import derive_seed, text_hash, value_hash, weights_hash
from tracegym.core.overlap import Overlap
from tracegym.core.prompts import with_system_prompt
from tracegym.core.protocols import Model, Recorder, as_model, unwrapped
from tracegym.core.specs import ModelSpec, open_model
from tracegym.core.splits import content_hash, likeness
from tracegym.core.stored import RecordedCalls, Recordings
from tracegym.core.system.files import make_folder, write_whole
from tracegym.core.system.log import Log
from tracegym.core.system.progress import Advance, note, progress
from tracegym.core.trajectory import Task, Trajectory
from tracegym.engine.vllm.serving import served
from tracegym.evaluation.provenance import PromptSource, Provenance, code_hash, hub_revision, versions
from tracegym.evaluation.results import Agreement, Evaluation, Unavailable
from tracegym.pipeline.agents import AgentSettings, BenchmarkSpec, Setup, SpendingSettings, first_tasks
from tracegym.pipeline.destinations import RedactionSettings, check_store, path_of, recording_to
from tracegym.pipeline.models import check_model, hf_name, local_folder
from tracegym.pipeline.outcomes import Job, Outcomes
from tracegym.pipeline.resuming import budget_in, inputs_hash, known_by_name, open_log
from tracegym.plugins.models.recorded import Answers
from tracegym.recorders.solves import SolvesOnly
from tracegym.rollouts.agent_function import AgentFunction
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.spending import CAP_REACHED, Budget, Metered, no_price, price_of

#: Charges a model's calls to the run's budget.
Meter = Callable[[Model], Model]


class EpisodeOptions(RedactionSettings, SpendingSettings, AgentSettings):
    #: How many tasks of an endless split are run, if `tasks` is left out.
    USUAL_TASKS: ClassVar[int] = 100

    tasks: int | None = Field(
        default=None, ge=1, description="How many tasks to run. Left out: 100, or a finite split whole."
    )
    attempts: int = Field(default=1, ge=1, le=1024, description="Episodes for each task.")
    split: str = Field(default="train", description="train, validation or test.")
    seed: int = Field(default=0, description="Seeds the tasks and the samples.")
    temperature: float | None = Field(default=None, ge=0, description="Left out: the model's own.")
    system_prompt: str | None = Field(
        default=None, description="Left out: a checkpoint's evolved prompt, or else the benchmark's."
    )
    evolved_prompt: bool = Field(
        default=True, description="Use the checkpoint's evolved prompt, if it has one."
    )
    keep_solved: bool = Field(default=False, description="Store only verified solves, without duplicates.")

    def count(self, benchmark: Benchmark) -> int | None:
        """How many tasks to run. None for all."""
        return self.tasks or (None if benchmark.ends(self.split) else self.USUAL_TASKS)


class Episodes:
    """The episodes that a stage is to run. Making it checks all that can be checked without weights.

    `model` is None for one that a recipe has yet to train. `tasks` replace those of the options' split.
    """

    title = "Collecting"
    tags: dict[str, str] = {}

    def __init__(
        self,
        benchmark: BenchmarkSpec,
        model: ModelSpec | None,
        options: EpisodeOptions,
        tasks: list[Task] | None = None,
    ) -> None:
        self._spec, self._model, self._name = benchmark, model, None if model is None else hf_name(model)
        self.setup = Setup(benchmark, options, self._name)
        self.options = options.on(self.setup.benchmark).model_copy(update={"verifier": self.setup.verifier})
        self._unavailable: list[Unavailable] = []
        #: Tasks that are left out of the run, with the reason.
        self._skipped: list[Unavailable] = []
        self._overlap: Overlap | None = None
        self.tasks = tasks or first_tasks(
            self.setup.benchmark,
            options.count(self.setup.benchmark),
            options.split,
            options.seed,
            options.difficulty,
            lambda task, reason: self._unavailable.append(Unavailable(task=task.id, reason=reason)),
        )
        self._folder = folder = local_folder(self._name)
        self.checkpoint = Checkpoint.read(folder) if folder and (folder / FILE).is_file() else None
        self._prompt_source = self._choose_prompt()
        #: None while its weights are not loaded.
        self._policy = None if model is None else self._checked_model(model)
        if self._policy:
            self.options = self.options.for_model(self._policy)
        self.setup.check(self.tasks[0], self._policy)
        if options.max_cost is not None and options.prices is None:
            self._check_price()

    def run(self, store: StoreSpec | None, out: Path | None, resume: bool | None) -> Evaluation:
        """Run those that no earlier sitting finished. A folder's weights are loaded only if there are any."""
        options, anchor = self.options, self._anchor(store, out, resume)
        check_store(store)
        self._warn()
        with ExitStack() as stack:
            if not self._folder:  # a model from the hub has no revision before it is loaded
                self._open(stack)
            jobs, provenance = self._jobs_and_provenance()
            log = stack.enter_context(closing(self._log(anchor, store, provenance, resume)))
            outcomes = Outcomes(jobs, log, path_of(store), resume, options.redacts, options.keep_solved)
            budget = budget_in(log, options.max_cost)
            if outcomes.pending:
                runner = self._runner(self._open(stack), budget)

                def kept(recorder: Recorder) -> Recorder:
                    if options.keep_solved:
                        return SolvesOnly(recorder, path_of(store), outcomes.mark_duplicate)
                    return recorder

                with recording_to(store, options.redactor(), kept) as sink:
                    self._play(replace(runner, sink=sink), outcomes, budget)
            evaluation = self._evaluation(outcomes, provenance, budget)
            if out is not None:
                make_folder(out.parent)
                write_whole(out, evaluation.to_json())
            if not evaluation.unfinished:
                outcomes.finish()
                if evaluation.infra_errors and log.path:
                    note("With --resume, the same command runs only the episodes with an infra_error again.")
        return evaluation

    # What a stage may change.

    def _others(self) -> list[ModelSpec]:
        """The models that take part besides the one that is measured."""
        return list(self.setup.kept.values())

    def _wrapped(self, policy: Model, meter: Meter) -> Model:
        """The model as the agent is to get it."""
        return policy

    def _warn(self) -> None:
        if self.options.attempts > 1 and self.options.temperature == 0:
            warn(
                "At temperature 0 a task's attempts are nearly all the same. Give --temperature, such as 0.7."
            )
        if self.checkpoint and self._held_out:
            # A checkpoint that was trained on every recorded task has none held out to be measured on.
            for warning in filter(None, {stage.data.get("warning") for stage in self.checkpoint.recipe}):
                warn(f"{self._name}: {warning}")

    @property
    def _held_out(self) -> bool:
        """Whether the tasks are recorded ones that training leaves out."""
        return isinstance(self.setup.benchmark, Recordings | RecordedCalls) and self.options.split != "train"

    # Checks.

    def _choose_prompt(self) -> PromptSource:
        given = self.options.system_prompt
        evolved = self.checkpoint.system_prompt if self.checkpoint and self.options.evolved_prompt else None
        if (text := evolved if given is None else given) is None:
            return "benchmark"
        self.setup.benchmark = with_system_prompt(self.setup.benchmark, text)
        return "checkpoint" if given is None else "option"

    def _checked_model(self, spec: ModelSpec) -> Model | None:
        if spec == "expert" and (check := getattr(self.setup.benchmark, "check_expert", None)):
            check()  # a world knows which line of its manifest is at fault
        model = check_model(spec, self.setup.benchmark)
        if isinstance(self.setup.agent, AgentFunction) and self._repeats_gateway(model):
            return replace(model, answers_alone=False)  # type: ignore[type-var]
        return model

    def _repeats_gateway(self, model: Model | None) -> bool:
        """Whether it repeats runs of the gateway, which saw the model's replies and not the app's answer."""
        found = map(model.recording, self.tasks) if isinstance(model, Answers) else ()
        return any(each and each.replies for each in found)

    def _check_price(self) -> None:
        """A cap needs something to count. A local model is free beside others that cost money."""
        if self._name and not self._others():
            raise no_price(f"hf:{self._name}")
        if self._policy and not (self._policy.in_process or price_of(self._policy)):
            raise no_price(self._policy.name)

    def _anchor(self, store: StoreSpec | None, out: Path | None, resume: bool | None) -> Path | None:
        """The file beside which the run's progress is kept."""
        if resume is not None and not isinstance(resume, bool):
            raise InputError(f"resume is {resume!r}. Give True or False, or leave it out.")
        if store is None and (self.options.keep_solved or self.options.redacts):
            flag = "--keep-solved" if self.options.keep_solved else "--redact"
            raise InputError(f"{flag} needs a --store.")
        anchor = out if out and (out.is_file() or not out.exists()) else path_of(store)
        if resume and anchor is None:
            raise InputError(
                "--resume needs a file in --out or --store, beside which a run keeps its progress."
            )
        return anchor

    # What identifies the run and its episodes.

    def _jobs_and_provenance(self) -> tuple[list[Job], Provenance]:
        benchmark, skipped = self.setup.benchmark, {each.task for each in self._skipped}
        jobs, hashes, prompts = list[Job](), list[str](), list[str]()
        for at, task in enumerate(self.tasks):
            fingerprint = fingerprint_of(benchmark, task)
            hashes.append(value_hash(task.id, content_hash(task), task.choices, fingerprint))
            prompts.append(str(benchmark.system_prompt_for(task)))
            if task.id not in skipped:
                content = value_hash(hashes[-1], prompts[-1], _hidden(benchmark, task))
                jobs += self._attempts(at, task, fingerprint, content)
        code = self.setup.code
        if self._policy and not self._folder:
            code["model"] = unwrapped(self._policy)
        return jobs, Provenance(
            tasks=value_hash(hashes),
            weights=weights_hash(self._folder) if self._folder else None,
            revision=hub_revision(self._name) if self._name and not self._folder else None,
            system_prompt=text_hash("\0".join(prompts) if len(set(prompts)) > 1 else prompts[0]),
            system_prompt_from=self._prompt_source,
            code={part: found for part, made in code.items() if (found := code_hash(made))},
            versions=versions(),
        )

    def _attempts(self, at: int, task: Task, fingerprint: str | None, content: str) -> list[Job]:
        seed, attempts = self.options.seed, range(self.options.attempts)
        seeds = [derive_seed(seed, at, attempt) if attempt else derive_seed(seed, at) for attempt in attempts]
        # With no state and no files, the prompt is all that there is to a task.
        known = fingerprint or type(self.setup.benchmark).open is Benchmark.open
        alike = task.group or (known and (likeness(task), fingerprint))
        group = value_hash(alike)[:16] if alike else None
        return [
            Job(task, fingerprint, n, each, value_hash(content, each)[:32], group)
            for n, each in enumerate(seeds)
        ]

    def _log(
        self, anchor: Path | None, store: StoreSpec | None, made: Provenance, resume: bool | None
    ) -> Log:
        """It has no file if what decides the episodes cannot be known."""
        if anchor is None:
            return Log()
        objects = [
            each
            for each in (self._model, *self._others())
            if each and not isinstance(each, str | os.PathLike)
        ]
        if any(as_model(each).fingerprint is None for each in objects):
            if resume:
                warn(
                    "A model object's weights are not known, so the run starts afresh. Give the model's spec."
                )
            return Log()
        if not resume and not all(map(known_by_name, (self._spec, self.options.agent, self.setup.verifier))):
            return Log()
        run = {
            "stage": type(self).__name__,
            "benchmark": self.setup.name,
            "results": [anchor.name, store is not None],
            "model": made.weights or (self._policy and [self._policy.name, self._policy.fingerprint]),
            **made.model_dump(include={"revision", "code", "versions"}),
        }
        inputs = inputs_hash(self.options, self._others(), run, free=("tasks", "attempts"))
        try:
            return open_log(anchor.absolute().parent, "episodes", inputs)
        except InputError:
            warn(
                f"The same run is already writing to {anchor}. This one starts afresh, and cannot be resumed."
            )
        except OSError as error:
            warn(f"This run cannot be resumed if it is interrupted: {describe(error)}")
        return Log()

    # Running.

    def _open(self, stack: ExitStack) -> Model:
        """A vLLM server that is started for the model runs until `stack` closes."""
        assert self._model is not None
        if self._policy is None and self._name and self.options.vllm:
            self._policy = stack.enter_context(served(self._name, self.options))
        elif self._policy is None:
            self._policy = open_model(self._model, self.setup.benchmark)
        return self._policy

    def _runner(self, policy: Model, budget: Budget) -> Runner:
        runner = self.setup.runner(policy, temperature=self.options.temperature, tags=self.tags)

        def meter(model: Model) -> Model:
            if price := price_of(model, self.options.prices if model.name == policy.name else None):
                return Metered(model, price, budget)
            if budget.cap is not None and not (model.in_process or (model is runner.model and self._name)):
                raise no_price(model.name, kept=model.name != policy.name)
            return model

        if isinstance(agent := runner.adapter, AgentFunction):
            agent = replace(agent, kept={role: meter(model) for role, model in agent.kept.items()})
        return replace(runner, model=self._wrapped(meter(runner.model), meter), adapter=agent)

    def _play(self, runner: Runner, outcomes: Outcomes, budget: Budget) -> None:
        jobs = {job.seed: job for job in outcomes.jobs}
        passed = "agree" if isinstance(runner.benchmark, RecordedCalls) else "solved"
        if isinstance(runner.adapter, AgentFunction):
            runner.adapter.usage.model_called |= outcomes.model_called

        async def episode(advance: Advance, task: Task, seed: int) -> Trajectory:
            if earlier := outcomes.outline(job := jobs[seed]):
                return earlier
            async with budget.episode(runner.limits.max_turns):
                if budget.reached:
                    return Trajectory(id=job.key, task=task, status="infra_error", error=CAP_REACHED)
                run = await runner.run(task, seed, on_end=partial(outcomes.add, job, self.setup.kept))
            advance(f"{outcomes.solved} {passed}" + (f", ${budget.spent:.2f}" if budget.spent else ""))
            return run

        try:
            with progress(self.title, outcomes.pending) as advance:
                runner.run_all(((job.task, job.seed) for job in outcomes.jobs), run=partial(episode, advance))
        except KeyboardInterrupt:
            again = "Run the same command again to go on."
            note(f"Stopped. {again if outcomes.lasting else 'This run cannot be resumed.'}")
            raise
        except TracegymError:
            if not outcomes.pending:  # it failed as a whole, so the next try must not take it up
                outcomes.finish()
            raise

    def _evaluation(self, outcomes: Outcomes, provenance: Provenance, budget: Budget) -> Evaluation:
        policy, benchmark = self._policy, self.setup.benchmark
        stands_in = bool(policy and policy.answers_alone)
        unused = isinstance(self.setup.agent, AgentFunction) and not (stands_in or outcomes.model_called)
        name = policy.name if policy and not self._folder else f"hf:{self._name}"
        names = {"benchmark": self.setup.name, "model": name + " (never called)" * unused}
        chosen = (
            names
            | self.options.model_dump(exclude=set(names))
            | {"tasks": self.options.tasks or len(self.tasks)}
        )
        more = {
            "provenance": provenance,
            "unavailable": [*self._unavailable, *self._skipped],
            "left_out": dict(benchmark.left_out) if isinstance(benchmark, Recordings | RecordedCalls) else {},
            "model_text": stands_in and self._repeats_gateway(policy),
            "overlap": self._overlap,
            "cost": budget.spent and round(budget.spent, 10),
        }
        evaluation = outcomes.evaluation(chosen).model_copy(update=more)
        if not isinstance(benchmark, RecordedCalls):
            return evaluation
        tasks = [*draw_tasks(benchmark, self.options.split, self.options.seed)]
        return evaluation.model_copy(update={"agreement": Agreement.of(evaluation, benchmark, tasks)})


def _hidden(benchmark: Benchmark, task: Task) -> list[object]:
    """What decides a task's episodes besides its text and files."""
    hidden: list[object] = [task.family, task.difficulty]
    with suppress(Exception):  # the benchmark's code, whose faults the episode will report
        hidden += [result.content for result in benchmark.recorded_results(task)]
        hidden.append(None if inspect.iscoroutinefunction(benchmark.label) else benchmark.label(task))
    return hidden
