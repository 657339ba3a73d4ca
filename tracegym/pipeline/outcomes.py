"""What is kept of the episodes of a `collect` or `eval`: an outcome of each, so that the run can resume."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tracegym.core.noun import Noun
from tracegym.core.system.log import Log
from tracegym.core.system.progress import note
from tracegym.core.trajectory import Score, Task, ToolResult, Trajectory
from tracegym.evaluation.results import Evaluation, TaskResult
from tracegym.recorders.traces import open_read_only
from tracegym.rollouts.spending import CAP_REACHED

_WITHHELD = "(not kept from the earlier sitting)"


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


class _Outcome(Noun):
    """All that a result needs of one episode."""

    result: TaskResult
    #: For the confusion table, so written only for a task with choices.
    answer: str | None = None
    #: Calls that were blocked or had no recorded result, without their arguments.
    calls: list[ToolResult] = []
    model_called: bool

    def with_text(self, task: str, answer: str | None, label: str | None, error: str | None) -> Self:
        result = self.result.model_copy(update={"task": task, "label": label, "error": error})
        return self.model_copy(update={"answer": answer, "result": result})


class Outcomes:
    """Starts with those in the log that still stand. `store` is the file that has the episodes whole."""

    def __init__(
        self,
        jobs: Sequence[Job],
        log: Log,
        store: Path | None,
        resume: bool | None,
        redacts: bool,
        solves_only: bool,
    ) -> None:
        self.jobs, self._log, self._solves_only, self.lasting = jobs, log, solves_only, log.path is not None
        # Text that is in a store must be nowhere else, or deleting or redacting it there would leave a copy.
        self._private = redacts or store is not None
        if resume is False or (log.get("finished") and not resume) or (store and not store.exists()):
            log.clear()
        elif log.get("finished"):
            log.put(False, "finished")
        logged = {job.key: log.get("episode", job.key) for job in jobs}
        self._done = {key: _Outcome.model_validate(each) for key, each in logged.items() if each}
        if store and self._done:
            self._match(store, redacts)
        self.solved = sum(each.result.solved for each in self._done.values())
        if self._done:
            note(f"Resuming: {len(self._done)} of {len(jobs)} episodes are done already.")

    @property
    def pending(self) -> int:
        return len(self.jobs) - len(self._done)

    @property
    def model_called(self) -> bool:
        return any(each.model_called for each in self._done.values())

    def add(self, job: Job, kept_roles: Collection[str], run: Trajectory) -> Trajectory:
        """Takes note of an episode before the store does, and gives it as the store is to have it."""
        if run.status == "infra_error" and CAP_REACHED in (run.error or ""):
            return run.model_copy(update={"status": "interrupted"})
        if run.status == "interrupted":
            return run
        odd = [call for call in run.tool_results if call.source in ("unrecorded", "blocked")]
        self._done[job.key] = outcome = _Outcome(
            result=TaskResult.of(run, fingerprint=job.fingerprint, attempt=job.attempt, seed=job.seed),
            answer=run.answer if job.task.choices else None,
            calls=[ToolResult(name=call.name, content="", source=call.source) for call in odd],
            model_called=any(step.agent not in kept_roles for step in run.steps),
        )
        self.solved += run.solved
        # A crash before any model call comes from the agent's surroundings, which may be mended by next time.
        if run.score is not None and (run.steps or run.status != "agent_error"):
            if self._private:
                outcome = outcome.with_text("", None, None, outcome.result.error and _WITHHELD)
            self._log.put(outcome.model_dump(), "episode", job.key)
        return run

    def mark_duplicate(self, trajectory: str) -> None:
        """The store had the like of it."""
        self._log.put(True, "duplicate", trajectory)

    def finish(self) -> None:
        self._log.put(True, "finished")

    def outline(self, job: Job) -> Trajectory | None:
        """As much of the episode as its outcome holds, if it is done."""
        if (outcome := self._done.get(job.key)) is None:
            return None
        result = outcome.result
        return Trajectory(
            id=result.trajectory,
            task=job.task,
            status=result.status,
            error=result.error,
            answer=outcome.answer,
            tool_results=outcome.calls,
            score=None if result.outcome is None else Score(outcome=result.outcome, answer=result.label),
        )

    def evaluation(self, settings: dict[str, Any]) -> Evaluation:
        results = [
            self._done[job.key].result.model_copy(update={"task": job.task.id, "group": job.group})
            for job in self.jobs
            if job.key in self._done
        ]
        more = {"unfinished": self.pending}
        if self._solves_only:
            repeats = sum(bool(self._log.get("duplicate", each.trajectory)) for each in results)
            more |= {"stored": sum(each.solved for each in results) - repeats, "duplicates": repeats}
        runs = list(filter(None, map(self.outline, self.jobs)))
        return Evaluation.of_results(results, runs, settings).model_copy(update=more)

    def _match(self, store: Path, redacts: bool) -> None:
        """Give the outcomes their text back, and drop those whose run the store should have and lacks.

        An outcome is logged before its trajectory is stored, so a crash between the two doubles nothing.
        """
        missing = {
            each.result.trajectory: key
            for key, each in self._done.items()
            if each.result.solved or not self._solves_only
        }
        with closing(open_read_only(store)) as traces:
            for run in traces.trajectories(scored=True):
                if (key := missing.pop(run.id, None)) and run.task and run.score and not redacts:
                    text = run.task.id, run.answer, run.score.answer, run.error
                    self._done[key] = self._done[key].with_text(*text)
        for id, key in missing.items():
            if not self._log.get("duplicate", id):
                del self._done[key]
