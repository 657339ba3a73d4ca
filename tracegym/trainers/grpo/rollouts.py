"""Gets each GRPO step its rollouts: before the update, or beside it."""

import inspect
import time
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace

from tracegym.core.hashing import derive_seed
from tracegym.core.settings import GRPOSettings
from tracegym.core.system.progress import note
from tracegym.core.trajectory import Task, Trajectory
from tracegym.rollouts.agent_function import AgentFunction
from tracegym.rollouts.background import Background
from tracegym.rollouts.runner import Runner
from tracegym.trainers.policy import Policy

#: Left to itself, overlap begins after this many steps in a row that idled for a third of their time,
_IDLE_STEPS = 2
#: and for at least this long.
_IDLE_SECONDS = 5.0


class Rollouts(ExitStack):
    """With overlap, two steps' groups are under way, and a step takes those that end first."""

    def __init__(self, policy: Policy, runner: Runner, settings: GRPOSettings) -> None:
        super().__init__()
        self._policy, self._settings = policy, settings
        self.overlapping = settings.overlap == "on"
        # An async agent may hold what belongs to the caller's thread, and a Ray worker's clock cannot stop.
        agent = runner.adapter
        own_loop = isinstance(agent, AgentFunction) and inspect.iscoroutinefunction(agent.function)
        unsuited = (
            own_loop
            or settings.deterministic
            or settings.token_budget  # overlap saves time, but spends more tokens on each update
            or policy.server_sleeps
            or (runner.executor and not policy.publish)
        )
        self._may_begin, self._idle_steps = settings.overlap == "auto" and not unsuited, 0
        self._background: Background | None = None
        #: The last step whose groups have been started.
        self._begun = 0
        self._running: dict[Future[list[Trajectory]], Task] = {}
        #: Of the last step's wait for its rollouts: how long, and how long with the sampler idle.
        self.seconds = self.idle_seconds = 0.0

    def take(self, runner: Runner, tasks: list[Task], step: int) -> list[tuple[Task, list[Trajectory]]]:
        """Start these tasks' groups, and wait until a step's worth of groups has ended."""
        started, busy, each = time.monotonic(), self._policy.model.busy_seconds, self._settings.rollouts
        groups, size = [], self._settings.tasks_per_step
        for batch in (tasks[at : at + size] for at in range(0, len(tasks), size)):
            number = self._begun = max(self._begun + 1, step)
            attempts = [task for task in batch for _ in range(each)]
            jobs = [(task, derive_seed(self._settings.seed, number, at)) for at, task in enumerate(attempts)]
            tagged = replace(runner, tags={"stage": "rollout", "step": str(number)})
            if self.overlapping:
                self._start(tagged, [jobs[at : at + each] for at in range(0, len(jobs), each)])
            else:
                runs = tagged.run_all(jobs)
                groups = [(task, runs[at * each : (at + 1) * each]) for at, task in enumerate(batch)]
        groups = groups or self._first_to_end(runner)
        self.seconds = time.monotonic() - started
        self.idle_seconds = self.seconds - (self._policy.model.busy_seconds - busy)
        return groups

    def consider(self, step_seconds: float) -> None:
        """Call it after each step."""
        idle = self.idle_seconds >= max(step_seconds / 3, _IDLE_SECONDS)
        self._idle_steps = self._idle_steps + 1 if idle else 0
        if self._may_begin and not self.overlapping and self._idle_steps >= _IDLE_STEPS:
            note("The trainer waits much of its time, so from here on rollouts overlap with updates.")
            self.overlapping = True

    def settle(self) -> None:
        """Wait for the episodes under way. Beside them, any others would pass `concurrency`."""
        futures.wait(self._running, return_when=futures.FIRST_EXCEPTION)

    def _start(self, runner: Runner, new: list[list[tuple[Task, int]]]) -> None:
        self._background = self._background or self.enter_context(closing(Background(runner.concurrency)))
        if not self._policy.publish:
            runner = replace(runner, held_seconds=self._policy.model.held_seconds)
        if runner.executor is not None:
            runner.executor.prepare(runner, runner.concurrency)
        self._running |= {self._background.start(runner, jobs): jobs[0][0] for jobs in new}

    def _first_to_end(self, runner: Runner) -> list[tuple[Task, list[Trajectory]]]:
        ended, wanted = set(), min(self._settings.tasks_per_step, len(self._running))
        for future in futures.as_completed(self._running):
            future.result()
            ended.add(future)
            if len(ended) == wanted:
                break
        oldest = [future for future in self._running if future.done()][:wanted]
        groups = [(self._running.pop(future), future.result()) for future in oldest]
        runner.review([run for _, runs in groups for run in runs])
        return groups
