"""Runs the episodes of an experiment that its ledger lacks, within its budget."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tracegym.core.episode import Sink
from tracegym.core.errors import TracegymError
from tracegym.core.system.progress import Advance, note, progress
from tracegym.core.trajectory import Score, Task, ToolResult, Trajectory
from tracegym.evaluation.results import Evaluation, TaskResult
from tracegym.pipeline.experiment import Experiment, Job
from tracegym.pipeline.ledger import Entry, Ledger
from tracegym.rollouts.agent_function import AgentFunction
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.spending import CAP_REACHED, Budget


class Batch:
    def __init__(self, experiment: Experiment, ledger: Ledger) -> None:
        self._experiment, self._ledger, self._settings = experiment, ledger, experiment.settings
        self.budget = Budget(self._settings.max_cost, ledger.spent, ledger.charge)
        self._jobs = {job.seed: job for job in experiment.jobs}
        self._done = {
            job.key: ledger.entries[job.key] for job in experiment.jobs if job.key in ledger.entries
        }
        self._solved = sum(entry.result.solved for entry in self._done.values())
        self._kept = {each.partition("=")[0] for each in self._settings.keep}
        if self._done:
            note(f"Resuming: {len(self._done)} of {len(self._jobs)} episodes are done already.")

    @property
    def pending(self) -> int:
        return len(self._jobs) - len(self._done)

    def run(self, title: str, runner: Runner, sink: Sink) -> None:
        if isinstance(runner.adapter, AgentFunction):
            runner.adapter.usage.model_called |= any(entry.model_called for entry in self._done.values())
        try:
            with progress(title, self.pending) as advance:
                together = _Together(**vars(runner), episode=partial(self._episode, runner, sink, advance))
                together.run_all((job.task, job.seed) for job in self._jobs.values())
        except KeyboardInterrupt:
            again = "Run the same command again to go on."
            note(f"Stopped. {again if self._ledger.lasting else 'This run cannot be resumed.'}")
            raise
        except TracegymError:
            if not self.pending:  # it failed as a whole, so the next try must not take it up
                self._ledger.finish()
            raise

    def evaluation(self) -> Evaluation:
        experiment, settings = self._experiment, self._settings
        done = [(job, self._done[job.key]) for job in self._jobs.values() if job.key in self._done]
        unused = experiment.own_agent and not any(entry.model_called for _, entry in done)
        names = {
            "benchmark": experiment.benchmark_name,
            "model": experiment.model_name + (" (never called)" if unused else ""),
        }
        chosen = names | settings.model_dump() | {"tasks": settings.tasks or len(experiment.tasks)}
        results = [
            entry.result.model_copy(update={"task": job.task.id, "group": job.group}) for job, entry in done
        ]
        more: dict[str, Any] = {
            "provenance": experiment.provenance,
            "overlap": experiment.overlap,
            "cost": self.budget.spent and round(self.budget.spent, 10),
            "unfinished": self.pending,
            "left_out": experiment.left_out,
            "model_text": experiment.model_text,
        }
        if settings.keep_solved:
            repeats = sum(each.trajectory in self._ledger.duplicates for each in results)
            more |= {"stored": sum(each.solved for each in results) - repeats, "duplicates": repeats}
        runs = [_outline(job.task, entry) for job, entry in done]
        return Evaluation.of_results(results, runs, chosen).model_copy(update=more)

    async def _episode(self, runner: Runner, sink: Sink, advance: Advance, seed: int) -> Trajectory:
        job = self._jobs[seed]
        if job.key in self._done:
            return _outline(job.task, self._done[job.key])
        async with self.budget.episode(runner.limits.max_turns):
            if self.budget.reached:
                return Trajectory(id=job.key, task=job.task, status="infra_error", error=CAP_REACHED)
            run = await replace(runner, sink=_Tap(sink, partial(self._ended, job))).run(job.task, seed)
        self._solved += run.solved
        advance(f"{self._solved} solved" + (f", ${self.budget.spent:.2f}" if self.budget.spent else ""))
        return run

    def _ended(self, job: Job, run: Trajectory) -> Trajectory:
        """Takes note of an episode, and gives it as the store is to have it."""
        if run.status == "infra_error" and CAP_REACHED in (run.error or ""):
            return run.model_copy(update={"status": "interrupted"})
        if run.status == "interrupted":
            return run
        odd = [call for call in run.tool_results if call.source in ("unrecorded", "blocked")]
        self._done[job.key] = entry = Entry(
            job=job.key,
            result=TaskResult.of(run, fingerprint=job.fingerprint, attempt=job.attempt, seed=job.seed),
            answer=run.answer if job.task.choices else None,
            calls=[ToolResult(name=call.name, content="", source=call.source) for call in odd],
            model_called=any(step.agent not in self._kept for step in run.steps),
            for_store=run.solved or not self._settings.keep_solved,
        )
        # A crash before any model call comes from the agent's surroundings, which may be mended by next time.
        if run.score is not None and (run.steps or run.status != "agent_error"):
            self._ledger.add(entry)
        return run


@dataclass(frozen=True)
class _Together(Runner):
    """The runner's way of running many at once, with each episode left to `episode`, by its seed."""

    episode: Callable[[int], Awaitable[Trajectory]] = field(kw_only=True)

    async def run(self, task: Task, seed: int = 0) -> Trajectory:
        return await self.episode(seed)


class _Tap(Sink):
    """One episode's way to the store, on which `on_end` sees it first."""

    def __init__(self, sink: Sink, on_end: Callable[[Trajectory], Trajectory]) -> None:
        super().__init__(None)
        self.store, self.recorder, self._sink, self._on_end = sink.store, sink.recorder, sink, on_end

    def send(self, event: str, **arguments: Any) -> None:
        if event == "episode_end":
            arguments["trajectory"] = self._on_end(arguments["trajectory"])
        self._sink.send(event, **arguments)


def _outline(task: Task, entry: Entry) -> Trajectory:
    """As much of the episode as its entry holds."""
    result = entry.result
    return Trajectory(
        id=result.trajectory,
        task=task,
        status=result.status,
        error=result.error,
        answer=entry.answer,
        tool_results=entry.calls,
        score=None if result.outcome is None else Score(outcome=result.outcome, answer=result.label),
    )
