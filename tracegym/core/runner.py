"""Runs an agent on a benchmark's tasks, many at once, and scores each episode."""

import asyncio
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tracegym.core import threads
from tracegym.core.benchmark import Benchmark, Environment
from tracegym.core.episode import Episode, Sink
from tracegym.core.errors import InfraError, InputError, LimitError, TracegymError, describe, warn
from tracegym.core.protocols import Adapter, Model, Reward
from tracegym.core.session import Limits, Session
from tracegym.core.task import Task
from tracegym.core.tools import FunctionTool
from tracegym.core.trajectory import Origin, Score, Status, Trajectory

#: Seconds that a cancelled agent, or an environment that is closing, gets to tidy up.
_GRACE = 5


@dataclass(frozen=True)
class Runner:
    """What the policy causes is a failure with a score. Only the rest is an unscored `infra_error`."""

    benchmark: Benchmark
    model: Model
    adapter: Adapter
    sink: Sink = field(default_factory=lambda: Sink(None))
    limits: Limits = field(default_factory=Limits)
    #: Replaces all of the agent's own sampling settings. None leaves them to the model.
    temperature: float | None = 0.0
    rewards: Mapping[str, Reward] = field(default_factory=dict)
    concurrency: int = 32
    tags: Mapping[str, str] = field(default_factory=dict)

    def run_all(
        self, jobs: Iterable[tuple[Task, int]], on_done: Callable[[Trajectory], None] = lambda _: None
    ) -> list[Trajectory]:
        """One trajectory for each (task, seed), in the same order."""
        queue, finished = enumerate(jobs), dict[int, Trajectory]()

        async def work() -> None:
            for index, (task, seed) in queue:
                finished[index] = await self.run(task, seed)
                on_done(finished[index])

        async def work_together() -> None:
            await asyncio.gather(*(work() for _ in range(self.concurrency)))

        threads.wait(work_together())
        return [finished[index] for index in sorted(finished)]

    async def run(self, task: Task, seed: int = 0) -> Trajectory:
        origin: Origin = getattr(self.model, "origin", "recorded")
        episode = Episode(self.sink, task, origin=origin, tags=self.tags)
        try:
            environment = await self._open(task)
            try:
                status, error = await self._act(episode, task, environment, seed)
                error = await self._score(episode, task, environment, status) or error
            finally:
                await self._close(environment)
            return episode.finish(status, error=error)
        except InfraError as cause:
            return episode.finish("infra_error", error=str(cause))
        except BaseException as cause:
            episode.finish("interrupted", error=describe(cause))
            raise

    async def _open(self, task: Task) -> Environment:
        try:
            async with asyncio.timeout(self.limits.timeout):
                environment = await threads.call(self.benchmark.open, task)
        except TracegymError:
            raise
        except Exception as error:  # the benchmark's code
            raise InfraError(f"The benchmark could not open task {task.id}: {describe(error)}") from error
        if not isinstance(environment, Environment):
            raise InputError(f"The benchmark's `open` returned {environment!r}. Return an Environment.")
        return environment

    async def _close(self, environment: Environment) -> None:
        if environment.close is not None:
            try:
                await asyncio.wait_for(threads.call(environment.close), _GRACE)
            except Exception as error:  # noqa: BLE001 - the benchmark's code
                warn(f"An environment did not close: {describe(error)}")

    async def _act(
        self, episode: Episode, task: Task, environment: Environment, seed: int
    ) -> tuple[Status, str | None]:
        session = Session(self.model, episode, task, self.limits, self.temperature, seed)
        tools = self.adapter.tools([session.bind(FunctionTool(tool)) for tool in environment.tools])
        agent = self.adapter.agent(self.adapter.model(session), tools, self.benchmark.system_prompt)
        acting = asyncio.ensure_future(self.adapter.run(agent, task.text))
        acting.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            ends: list[asyncio.Future[Any]] = [acting, asyncio.wrap_future(session.stopped)]
            done, _ = await asyncio.wait(ends, timeout=self.limits.timeout, return_when="FIRST_COMPLETED")
            if not done:
                session.time_out()
        finally:
            over = LimitError("The episode is over.")
            cause = session.stop(over)
            acting.cancel()
            await asyncio.wait([acting], timeout=_GRACE)
        if cause is not over:
            if isinstance(cause, LimitError):
                return "truncated", str(cause)
            raise cause
        if crash := asyncio.CancelledError() if acting.cancelled() else acting.exception():
            return "agent_error", describe(crash)
        episode.set_answer(acting.result())
        return "done", None

    async def _score(
        self, episode: Episode, task: Task, environment: Environment, status: Status
    ) -> str | None:
        """Score the episode. Returns what went wrong in the verifier, if anything did."""
        outcome, fault = 0.0, None
        if status == "done":
            outcome, fault = await self._verify(task, environment, episode.trajectory.answer or "")
        verified = episode.trajectory.model_copy(update={"status": status, "score": Score(outcome=outcome)})
        components, absent = {}, {}
        for name, reward in self.rewards.items():
            try:
                async with asyncio.timeout(self.limits.timeout):
                    value = float(await threads.call(reward, verified, environment))
                if not math.isfinite(value):
                    raise ValueError(f"it returned {value}")
                components[name] = value
            except Exception as error:  # noqa: BLE001 - the plugin's code
                absent[name] = describe(error)
                warn(f"The reward {name} could not be computed: {describe(error)}")
        episode.score(Score(outcome=outcome, components=components, absent=absent))
        return fault

    async def _verify(self, task: Task, environment: Environment, answer: str) -> tuple[float, str | None]:
        try:
            async with asyncio.timeout(self.limits.timeout):
                verdict = await threads.call(self.benchmark.verify, task, environment, answer)
        except InfraError:
            raise
        except Exception as error:  # noqa: BLE001 - the benchmark's code
            # An odd answer can cause this, so leaving the episode out would flatter the model.
            fault = f"The verifier failed, which counts as unsolved: {describe(error)}"
            warn(fault)
            return 0.0, fault
        verdict = verdict.item() if hasattr(verdict, "item") else verdict  # numpy's bool is not a number
        if not isinstance(verdict, numbers.Real) or not 0 <= float(verdict) <= 1:
            raise InputError(f"`verify` returned {verdict!r} for task {task.id}. Return a bool, or 0 to 1.")
        return float(verdict), None
