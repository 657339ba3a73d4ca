"""The loop that GRPO and DAgger share: draw tasks, let the model try them, learn, validate and save."""

import hashlib
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import torch

from tracegym.core.benchmark import Benchmark, draw_tasks
from tracegym.core.checkpoint import Stage
from tracegym.core.errors import warn
from tracegym.core.overlap import marks_of
from tracegym.core.settings import RoundSettings
from tracegym.core.system.progress import note, progress
from tracegym.core.trajectory import Task, Trajectory
from tracegym.evaluation.results import Evaluation
from tracegym.rollouts.runner import Runner
from tracegym.trainers.curriculum import open_curriculum
from tracegym.trainers.journal import Journal
from tracegym.trainers.policy import Policy

_WARM_UP_STEPS = 2
#: The name of a method's warning that it cannot go on. Resuming may make that untrue.
STOPPED = "stopped"


class Round(NamedTuple):
    metrics: dict[str, float]
    #: Each task that was learnt from, and whether each try was right. The curriculum prefers tasks with both.
    outcomes: list[tuple[Task, list[bool]]]
    #: For the progress bar.
    summary: str


class Method(Protocol):
    """What GRPO and DAgger each do in a round."""

    name: str
    title: str

    @property
    def lookahead(self) -> int:
        """For how many later rounds it wants the tasks already."""

    def run_round(
        self, runner: Runner, optimiser: torch.optim.Optimizer, tasks: list[Task], step: int
    ) -> Round | None:
        """Run the tasks, and update the policy. None if it finds that it cannot go on, and learnt nothing."""

    def settle(self) -> None:
        """Wait until none of its episodes is running."""

    def can_go_on(self) -> bool: ...

    def symptoms(self, history: Sequence[Mapping[str, float]], ended: bool) -> Iterable[tuple[str, str]]:
        """A name and a warning for each thing that is going wrong."""


def run_rounds(
    method: Method,
    policy: Policy,
    runner: Runner,
    settings: RoundSettings,
    difficulty: Collection[int],
    journal: Journal,
) -> Stage:
    """Train until the steps or the token budget are used up. `runner` runs the policy's model."""
    if settings.deterministic:
        runner = replace(runner, concurrency=1)
    exploring = replace(runner, temperature=settings.temperature)
    difficulty, optimiser = settings.tiers(difficulty), policy.optimiser()

    saved = journal.restore(policy, optimiser)
    curriculum = open_curriculum(runner.benchmark, settings, difficulty, saved.get("curriculum", {}))
    validation = _Validation(policy, runner, settings, difficulty, saved.get("best", {}))
    seen = _TasksSeen(saved.get("digest", ""), saved.get("marks", {}))
    history: list[dict[str, float]] = saved.get("history", [])
    warnings: dict[str, str] = saved.get("warnings", {})
    if method.can_go_on():
        warnings.pop(STOPPED, None)

    def state() -> dict[str, object]:
        parts = {"curriculum": curriculum.state(), "best": validation.state()}
        return parts | {"history": history, "warnings": warnings, "marks": seen.marks, "digest": seen.digest}

    def validate_and_warn(*, ended: bool) -> None:
        if settings.validation_tasks and (len(history) % settings.validate_every == 0 or ended):
            before = _token_passes(policy)
            method.settle()
            history[-1]["token_passes"] += _token_passes(policy) - before
            history[-1] |= validation.run(len(history))
        for name, warning in method.symptoms(history, ended):
            if name not in warnings:
                warn(warnings.setdefault(name, warning))

    if policy.publish:
        policy.publish()
    if not saved:
        validation.run(0)
    drawn = len(history)
    with progress(method.title, settings.steps - len(history)) as advance:
        while method.can_go_on() and (done := _share_done(settings, history)) < 1:
            if settings.deterministic:
                policy.model.forget()
            step, started, before = len(history) + 1, time.monotonic(), _token_passes(policy)
            first, drawn = drawn + 1, min(step + method.lookahead, settings.steps)
            tasks = [task for each in range(first, drawn + 1) for task in curriculum.draw(each)]
            optimiser.param_groups[0]["lr"] = _learning_rate(settings, step, done)

            if (result := method.run_round(exploring, optimiser, tasks, step)) is None:
                if history:
                    validate_and_warn(ended=True)
                break

            seen.add([task for task, _ in result.outcomes], runner.benchmark)
            metrics = result.metrics | curriculum.learn(result.outcomes)
            metrics |= {"seconds": time.monotonic() - started, "token_passes": _token_passes(policy) - before}
            history.append(metrics)
            validate_and_warn(ended=not method.can_go_on() or _share_done(settings, history) >= 1)
            journal.report(method.name, step, metrics)
            journal.save(policy, optimiser, state)
            advance(result.summary, _rounds_left(settings, history))

    data: dict[str, Any] = {
        "tasks": len(history) * settings.tasks_per_step,
        "difficulty": difficulty,
        "limits": runner.limits.model_dump(),
        "sha256": seen.digest,
        "warnings": list(warnings.values()),
        **({"unfinished": True} if _share_done(settings, history) < 1 else {}),
        **seen.marks,
        **validation.restore_best(),
    }
    return Stage(name=method.name, settings=settings.model_dump(), data=data, history=history)


def solve_metrics(rollouts: Sequence[Trajectory]) -> dict[str, float]:
    """Of scored episodes."""
    metrics = {
        "solve_rate": fmean(run.solved for run in rollouts),
        "truncated": fmean(run.status == "truncated" for run in rollouts),
        "turns": fmean(len(run.steps) for run in rollouts),
    }
    for family in sorted({run.task.family for run in rollouts if run.task and run.task.family}):
        members = [run for run in rollouts if run.task and run.task.family == family]
        metrics[f"solve_rate/{family}"] = fmean(run.solved for run in members)
    return metrics


def _learning_rate(settings: RoundSettings, step: int, share_done: float) -> float:
    """A short warm-up, level until half way, then down in a line."""
    return settings.peak_rate * min(step / _WARM_UP_STEPS, 1, 2 * (1 - share_done))


def _token_passes(policy: Policy) -> float:
    """Sampling takes a token through the network once. Training takes it forward and back."""
    return float(policy.model.tokens_computed + 2 * policy.tokens_computed)


def _share_done(settings: RoundSettings, history: Sequence[Mapping[str, float]]) -> float:
    spent = sum(each.get("token_passes", 0) for each in history)
    return max(len(history) / settings.steps, spent / settings.token_budget if settings.token_budget else 0)


def _rounds_left(settings: RoundSettings, history: Sequence[Mapping[str, float]]) -> int:
    """A token budget may end the training long before its steps do."""
    expected = math.ceil(len(history) / _share_done(settings, history))
    return max(min(expected, settings.steps) - len(history), 0)


@dataclass
class _TasksSeen:
    """What a checkpoint records of the tasks that it was trained on."""

    digest: str
    #: By these, an evaluation finds tasks that were trained on.
    marks: dict[str, list[str]]

    def add(self, tasks: Sequence[Task], benchmark: Benchmark) -> None:
        text = ascii([self.digest, *((task.id, task.text) for task in tasks)])
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        for name, more in marks_of(tasks, benchmark).items():
            self.marks[name] = sorted({*self.marks.get(name, ()), *more})


class _Validation:
    """Measures the policy on validation tasks, and keeps the best weights: the later ones on a tie."""

    def __init__(
        self,
        policy: Policy,
        runner: Runner,
        settings: RoundSettings,
        difficulty: Collection[int],
        state: dict[str, Any],
    ) -> None:
        self._policy = policy
        # A paid judge has nothing to add here.
        self._runner = replace(runner, temperature=0.0, rewards={}, tags={"stage": "validation"})
        tasks = draw_tasks(runner.benchmark, "validation", settings.seed, difficulty)
        self._tasks = list(islice(tasks, settings.validation_tasks))
        self._rates: dict[int, float] = state.get("rates", {})
        self._step: int = state.get("step", 0)
        self._weights: list[torch.Tensor] = state.get("weights", [])

    def run(self, step: int) -> dict[str, float]:
        rate = Evaluation.of(self._runner.run_all((task, 0) for task in self._tasks)).rate
        if rate is None:
            return {}
        if rate >= max(self._rates.values(), default=0.0):
            self._step = step
            self._weights = [each.to("cpu", copy=True) for _, each in self._policy.named_weights()]
        self._rates[step] = rate
        note(f"Validation after {step} steps: {rate:.0%} of {len(self._tasks)} tasks.")
        return {"validation_rate": rate}

    def state(self) -> dict[str, Any]:
        return {"rates": self._rates, "step": self._step, "weights": self._weights}

    def restore_best(self) -> dict[str, object]:
        """Give the policy those weights, and return what the checkpoint records of the choice."""
        if not self._rates:
            return {}
        self._policy.set_weights(self._weights)
        note(f"Keeping the weights of step {self._step}, the best on validation.")
        return {
            "kept_step": self._step,
            "validation_rates": {str(at): rate for at, rate in self._rates.items()},
        }
