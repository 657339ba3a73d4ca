"""Scores a finished episode with the verifier and each reward."""

import asyncio
import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tracegym.core.benchmark import Benchmark, Environment
from tracegym.core.errors import InfraError, TracegymError, describe, warn
from tracegym.core.protocols import Reward
from tracegym.core.system.threads import Worker
from tracegym.core.trajectory import Score, Task, Trajectory
from tracegym.core.verifiers import MOST_CHOICES, outcome_of


@dataclass(frozen=True)
class Scorer:
    """Calls the benchmark's code on the episode's own thread, each call within `timeout` seconds."""

    environment: Environment
    worker: Worker
    timeout: float

    async def verify(self, benchmark: Benchmark, task: Task, answer: str) -> tuple[float, str | None]:
        """The outcome, and what went wrong in the verifier if anything did."""
        try:
            async with asyncio.timeout(self.timeout):
                verdict = await self.worker.call(benchmark.verify, task, self.environment, answer)
        except InfraError:
            raise
        except Exception as error:  # noqa: BLE001 - the benchmark's code
            # An odd answer can cause this, so leaving the episode out would flatter the model.
            fault = f"The verifier failed, which counts as unsolved: {describe(error)}"
            warn(fault)
            return 0.0, fault
        return outcome_of(verdict, task), None

    async def score(
        self,
        trajectory: Trajectory,
        outcome: float,
        rewards: Mapping[str, Reward],
        benchmark: Benchmark | None = None,
    ) -> Score:
        """With the benchmark, the score also holds the task's label."""
        verified = trajectory.model_copy(update={"score": Score(outcome=outcome)})
        components, absent = {}, {}
        for name, reward in rewards.items():
            try:
                components[name] = await self._reward(reward, verified)
            except Exception as error:  # noqa: BLE001 - the plugin's code
                absent[name] = describe(error)
                warn(f"The reward {name} could not be computed: {describe(error)}")
        label = None
        if benchmark is not None and trajectory.task is not None:
            try:
                async with asyncio.timeout(self.timeout):
                    # Rewards mean training, where nobody reads a confusion table.
                    label = await self._label(benchmark, trajectory.task, search=not rewards)
            except Exception as error:  # noqa: BLE001 - the benchmark's code
                warn(f"A task's label could not be found: {describe(error)}")
        return Score(outcome=outcome, answer=label, components=components, absent=absent)

    async def _reward(self, reward: Reward, trajectory: Trajectory) -> float:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                value = await self.worker.call(reward, trajectory, self.environment)
        except TimeoutError:
            if limit.expired():
                raise TracegymError(f"It did not return within {self.timeout:g} s.") from None
            raise
        with suppress(TypeError, ValueError):
            if math.isfinite(number := float(value)):
                return number
        raise TracegymError(f"It returned {reprlib.repr(value)}. Return a number.")

    async def _label(self, benchmark: Benchmark, task: Task, search: bool) -> str | None:
        """What the benchmark says it is, or else the only choice that the verifier accepts."""
        if type(benchmark).label is not Benchmark.label:
            label = await self.worker.call(benchmark.label, task)
            return None if label is None else str(label)
        if not search or not task.choices or len(task.choices) > MOST_CHOICES:
            return None
        verify = partial(self.worker.call, benchmark.verify, task, self.environment)
        accepted = [choice for choice in task.choices if await verify(choice) >= 1]
        return accepted[0] if len(accepted) == 1 else None
