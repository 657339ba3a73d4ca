"""Draws tasks from a benchmark."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError, TracegymError, describe
from tracegym.core.task import SPLITS, Task

#: An endless benchmark is given up on after this many tasks in a row of other difficulties.
_PATIENCE = 10_000


def draw_tasks(
    benchmark: Benchmark, split: str, seed: int, difficulty: Collection[int] = ()
) -> Iterator[Task]:
    """The split's tasks of the given difficulties (all, if none is given). An error if there are none."""
    if split not in SPLITS:
        raise InputError(f"There is no split {split!r}. Choose from {', '.join(SPLITS)}.")
    found, passed, seen = False, 0, set()
    try:
        for task in benchmark.tasks(split, seed):
            if not isinstance(task, Task):
                raise InputError(f"The benchmark's `tasks` gave {task!r}. Yield tracegym.Task objects.")
            if not difficulty or task.difficulty in difficulty:
                found, passed = True, 0
                # SFT knows a held-out run by its task's split.
                yield task if task.split else task.model_copy(update={"split": split})
            else:
                seen.add(task.difficulty)
                if (passed := passed + 1) >= _PATIENCE:
                    break
    except TracegymError:
        raise
    except Exception as error:  # the benchmark's code
        raise InputError(f"The benchmark could not list its {split} tasks: {describe(error)}") from error
    if not found and seen == {None}:
        raise InputError("The benchmark's tasks have no difficulty. Leave out --difficulty.")
    if not found and seen:
        wanted, there = ", ".join(map(str, difficulty)), ", ".join(sorted(map(str, seen)))
        raise InputError(f"The {split} split has no task of difficulty {wanted}. Choose from {there}.")
    if not found:
        raise InputError(f"The benchmark has no tasks in its {split} split. Choose another split.")


def training_tasks(benchmark: Benchmark, seed: int, difficulty: Collection[int] = ()) -> Iterator[Task]:
    """The train split without end, with families taking turns as far as their numbers allow.

    With few tasks in an update, one family's gradient would push every family toward its commands.
    """
    while True:
        tasks = draw_tasks(benchmark, "train", seed, difficulty)
        while window := list(islice(tasks, 1000)):
            families = defaultdict(list)
            for task in window:
                families[task.family].append(task)
            yield from (task for turn in zip_longest(*families.values()) for task in turn if task is not None)
