"""Chooses the tasks of each round of GRPO or DAgger."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, islice
from statistics import fmean
from typing import Any, Protocol

from tracegym.core.benchmark import Benchmark, draw_tasks, training_tasks
from tracegym.core.errors import InputError
from tracegym.core.hashing import derive_seed
from tracegym.core.settings import RoundSettings
from tracegym.core.system.progress import note
from tracegym.core.trajectory import Task

#: How far an endless benchmark is read to learn its tiers and families, or to find one's next task.
_LOOK_AHEAD = 1000
#: The weight of a family's latest group in its running averages.
_RECENCY = 0.5
#: Added to each family's share of mixed groups, so that none is given up for good.
_FLOOR = 0.15
#: Steps with no mixed group in the top tier, after which waiting there teaches nothing.
_PATIENCE = 3


class Curriculum(Protocol):
    def draw(self, step: int) -> list[Task]: ...

    def learn(self, outcomes: Sequence[tuple[Task, Sequence[bool]]]) -> dict[str, float]:
        """Given whether each rollout of each task solved it. Returns metrics."""

    def state(self) -> dict[str, Any]:
        """Plain values, from which `open_curriculum` goes on."""


def open_curriculum(
    benchmark: Benchmark, settings: RoundSettings, difficulty: Collection[int], state: dict[str, Any]
) -> Curriculum:
    if settings.curriculum == "adaptive":
        return Adaptive(benchmark, settings, difficulty, state)
    stages = settings.schedule or [(list(difficulty), settings.steps)]
    if settings.curriculum == "fixed" and not settings.schedule:
        tasks = _first_tasks(benchmark, settings, difficulty)
        tiers = sorted({task.difficulty for task in tasks if task.difficulty is not None})
        if not tiers:
            raise InputError("A fixed curriculum needs tasks that have a difficulty. Leave it out.")
        ends = [round(settings.steps * (at + 1) / len(tiers)) for at in range(len(tiers))]
        stages = [([tier], end - start) for tier, start, end in zip(tiers, [0, *ends], ends, strict=False)]
    return Fixed(benchmark, settings, stages, state)


class Fixed:
    """Each stage has its tiers and its number of steps. With no curriculum there is one stage."""

    def __init__(
        self,
        benchmark: Benchmark,
        settings: RoundSettings,
        stages: Sequence[tuple[list[int], int]],
        state: dict[str, Any],
    ) -> None:
        self._count = settings.tasks_per_step
        streams = {tuple(tiers): training_tasks(benchmark, settings.seed, tiers) for tiers, _ in stages}
        self._streams = [streams[tuple(tiers)] for tiers, steps in stages for _ in range(steps)]
        self._drawn = 0
        for step in range(1, state.get("drawn", 0) + 1):
            self.draw(step)

    def draw(self, step: int) -> list[Task]:
        self._drawn = step
        return list(islice(self._streams[step - 1], self._count))

    def learn(self, outcomes: Sequence[tuple[Task, Sequence[bool]]]) -> dict[str, float]:
        return {}

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}


@dataclass
class _Family:
    """A family within one tier."""

    tier: int
    name: str
    used: int = 0
    #: Running averages, over its groups, of the solve rate and of being mixed. None before the first.
    solved: float | None = None
    mixed: float | None = None

    @property
    def weight(self) -> float:
        return _FLOOR + (1.0 if self.mixed is None else self.mixed)


class Adaptive:
    """Draws each family of the open tiers in proportion to how often its groups are mixed.

    The next tier opens when the top one's solve rate reaches `mastery`, or when it has stopped giving mixed
    groups. At least `revisit` of the draws go to the tiers below the top.
    """

    def __init__(
        self,
        benchmark: Benchmark,
        settings: RoundSettings,
        difficulty: Collection[int],
        state: dict[str, Any],
    ) -> None:
        self._settings, self._stream = settings, training_tasks(benchmark, settings.seed, difficulty)
        self._tasks = defaultdict[tuple[int, str], list[Task]](list)
        self._families = dict[tuple[int, str], _Family]()
        self._read = 0
        self._read_on(state.get("read") or len(_first_tasks(benchmark, settings, difficulty)))
        # The benchmark may have changed since the state was saved, and lost a family or a tier.
        saved = {(each["tier"], each["name"]): _Family(**each) for each in state.get("families", [])}
        self._families = {key: saved.get(key, each) for key, each in self._families.items()}
        tiers = sorted(tier for tier, _ in self._families)
        self._top = max((tier for tier in tiers if tier <= state.get("top", tiers[0])), default=tiers[0])
        self._idle: int = state.get("idle", 0)

    def draw(self, step: int) -> list[Task]:
        families = [each for _, each in sorted(self._families.items()) if each.tier <= self._top]
        below = sum(each.weight for each in families if each.tier < self._top)
        top = sum(each.weight for each in families) - below
        share = max(self._settings.revisit, below / (below + top)) if below else 0.0
        chances = [
            each.weight * (share / below if each.tier < self._top else (1 - share) / top) for each in families
        ]
        # Evenly spaced points, so that no family fills a step and pulls the others toward its commands.
        count = self._settings.tasks_per_step
        offset = random.Random(derive_seed(self._settings.seed, step)).random()
        ends = list(accumulate(chances))
        points = [(at + offset) / count * ends[-1] for at in range(count)]
        return [self._next(families[sum(end < point for end in ends[:-1])]) for point in points]

    def learn(self, outcomes: Sequence[tuple[Task, Sequence[bool]]]) -> dict[str, float]:
        top, mixed_at_top = self._top, False
        for task, solves in outcomes:
            if solves:
                family, mixed = self._families[_key(task)], len(set(solves)) > 1
                family.solved = _averaged(family.solved, fmean(solves))
                family.mixed = _averaged(family.mixed, mixed)
                mixed_at_top |= mixed and family.tier == top
        self._idle = 0 if mixed_at_top else self._idle + 1
        rates = [
            each.solved for each in self._families.values() if each.tier == top and each.solved is not None
        ]
        mastered = bool(rates) and fmean(rates) >= self._settings.mastery
        if (mastered or self._idle >= _PATIENCE) and (higher := [t for t, _ in self._families if t > top]):
            self._top, self._idle = min(higher), 0
            note(
                f"Tier {top} {'is mastered' if mastered else 'teaches nothing now'}. Tier {self._top} opens."
            )
        return {"top_tier": float(top)}

    def state(self) -> dict[str, Any]:
        families = [asdict(each) for each in self._families.values()]
        return {"families": families, "read": self._read, "top": self._top, "idle": self._idle}

    def _next(self, family: _Family) -> Task:
        """Its next unused task, or an earlier one where it is too rare to find."""
        tasks, limit = self._tasks[family.tier, family.name], self._read + _LOOK_AHEAD
        while family.used >= len(tasks) and self._read < limit:
            self._read_on(1)
        family.used += 1
        return tasks[(family.used - 1) % len(tasks)]

    def _read_on(self, count: int) -> None:
        self._read += count
        for task in islice(self._stream, count):
            self._tasks[key := _key(task)].append(task)
            self._families.setdefault(key, _Family(*key))


def _first_tasks(benchmark: Benchmark, settings: RoundSettings, difficulty: Collection[int]) -> list[Task]:
    tasks = draw_tasks(benchmark, "train", settings.seed, difficulty)
    return list(islice(tasks, None if benchmark.ends("train") else _LOOK_AHEAD))


def _key(task: Task) -> tuple[int, str]:
    return task.difficulty or 0, task.family or ""


def _averaged(before: float | None, latest: float) -> float:
    return float(latest) if before is None else (1 - _RECENCY) * before + _RECENCY * latest
