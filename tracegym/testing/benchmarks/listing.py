"""The checks of a benchmark's lists of tasks."""

import inspect
import json
import os
import pickle
import subprocess
import sys
from collections import Counter
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tracegym.core.benchmark import Benchmark
from tracegym.core.specs import open_benchmark
from tracegym.core.splits import content_hash, wording
from tracegym.core.system.references import FILE_MODULES
from tracegym.core.trajectory import Task
from tracegym.testing.benchmarks.trial import Trial, listing, play_expert
from tracegym.testing.report import Failed, Skipped, shown

#: For each split, each task's parts by name.
Description = dict[str, list[dict[str, Any]]]
_PLAYED = 3
_INSIDE = "TRACEGYM_CHECK_PROCESS"
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from {} import main; main(sys.argv[1])"
_SEEDED = "Draw from random.Random(f'{split}/{seed}') in `tasks`, and from random.Random(task.id) in `open`."


def tasks_are_well_formed(trial: Trial) -> str:
    for split, tasks in trial.listed.items():
        [(id, count)] = Counter(task.id for task in tasks).most_common(1)
        if count > 1:
            raise Failed(f"{count} {split} tasks have the id {id!r}.", "Give each task an id of its own.")
        for task in tasks:
            if not task.text.strip() and not trial.observes:
                remedy = "Give it a `prompt` or an `input`, or give its environment an `observation`."
                raise Failed(f"Task {task.id!r} asks nothing.", remedy)
            if task.split not in (None, split):
                raise Failed(
                    f"Task {task.id!r} is listed under {split}, and its `split` is {task.split!r}.",
                    "Yield only the tasks of the split that is asked for.",
                )
    return ", ".join(f"{len(tasks)} {split}" for split, tasks in trial.listed.items()) + " listed."


def tasks_repeat_from_their_seed(trial: Trial) -> str:
    seed, count = trial.settings.seed, trial.settings.tasks
    first = _describe(trial.benchmark, seed, count)
    ids = {split: [task.id for task in tasks[:count]] for split, tasks in trial.listed.items()}
    if ids != {split: [task["id"] for task in tasks] for split, tasks in first.items()}:
        raise Failed("A second call of `tasks` gave other tasks.", _SEEDED)
    _compare(first, _describe(trial.benchmark, seed, count), "on a second call", _SEEDED)
    return _compare(first, _describe(trial.another(), seed, count), "in a second object", _SEEDED)


def tasks_repeat_in_another_process(trial: Trial) -> str:
    here = _describe(trial.benchmark, trial.settings.seed, trial.settings.tasks)
    remedy = f"Do not use hash(), the order of a set, the clock or an unseeded generator. {_SEEDED}"
    return _compare(here, _describe_in_subprocess(trial), "in a new process", remedy)


def splits_are_disjoint(trial: Trial) -> str:
    """Under two seeds, since a model is trained with one and may be measured with another."""
    if len(trial.listed) < 2:
        raise Skipped(f"Only the {next(iter(trial.listed))} split has tasks.")
    seed, benchmark = trial.settings.seed, trial.benchmark
    seen: dict[object, tuple[str, str]] = {}
    for at, listed in enumerate([trial.listed, listing(benchmark, seed + 1, 10 * trial.settings.tasks)]):
        for split, task in ((split, task) for split, tasks in listed.items() for task in tasks):
            here = split, f"{task.id!r} of the {split} split (seed {seed + at})"
            if (other := seen.setdefault(task.id, here))[0] != split:
                raise Failed(
                    f"The id {other[1]} is also in the {split} split (seed {seed + at}).",
                    "Give each split its own tasks, whatever the seed, and put the split in their ids.",
                )
            if (other := seen.setdefault((wording(task), benchmark.fingerprint(task)), here))[0] != split:
                raise Failed(
                    f"Task {other[1]} and task {here[1]} have the same content: {shown(task.text)}.",
                    "Choose a task's split by a hash of its content. If only the prompt is shared, define "
                    "`fingerprint` as a hash of what differs.",
                )
    return f"{sum(isinstance(key, tuple) for key in seen)} tasks, under seeds {seed} and {seed + 1}."


def _compare(first: Description, second: Description, where: str, remedy: str) -> str:
    for split in first | second:
        pairs = zip_longest(first.get(split, []), second.get(split, []), fillvalue=dict[str, object]())
        for number, (one, other) in enumerate(pairs, 1):
            for part in (part for part in one | other if one.get(part) != other.get(part)):
                raise Failed(
                    f"The {part} of {split} task {number} was {shown(one.get(part))}, "
                    f"and {shown(other.get(part))} {where}.",
                    remedy,
                )
    return f"{sum(map(len, first.values()))} tasks."


def _describe(benchmark: Benchmark, seed: int, count: int) -> Description:
    """A few are also played, since `open` may hold the part that varies."""
    found: Description = {}
    for split, tasks in listing(benchmark, seed, count).items():
        found[split] = [_parts(benchmark, task) for task in tasks]
        for task, parts in zip(tasks[:_PLAYED], found[split], strict=False):
            for run in play_expert(benchmark, [task]):
                parts["expert's answer"] = run.answer
    return found


def _parts(benchmark: Benchmark, task: Task) -> dict[str, Any]:
    label = benchmark.label(task)
    return task.model_dump(exclude={"input"}) | {
        "input": content_hash(Task(id="", input=task.input)),
        "fingerprint": benchmark.fingerprint(task),
        "label": None if label is None else str(label),
        "system prompt": benchmark.system_prompt_for(task),
    }


def _describe_in_subprocess(trial: Trial) -> Description:
    """With another hash seed, which changes `hash` of text and the order of sets."""
    if _INSIDE in os.environ:  # a file that checks itself when imported would start processes without end
        raise Skipped("This is the other process.")
    file, settings = trial.subject.scratch / "tasks", trial.settings
    file.write_bytes(
        _packed((_portable(trial.subject.plugin), settings.sandbox, settings.seed, settings.tasks))
    )
    hashing = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    done = subprocess.run(
        [sys.executable, "-c", _PROGRAM.format(__name__), str(file), *map(str, sys.path)],
        env=os.environ | {"PYTHONHASHSEED": hashing, _INSIDE: "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=settings.timeout,
    )
    result = file.with_suffix(".json")
    if not result.exists():
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if not file.with_suffix(".made").exists():
            raise Skipped(f"A new process cannot make the benchmark ({last}). Check it as file.py:Class.")
        raise Failed(f"In a new process it ends with {last}", "Keep no state outside the benchmark.")
    found: Description = json.loads(result.read_bytes())
    return found


def main(path: str) -> None:
    """What the subprocess runs."""
    file = Path(path)
    plugin, sandbox, seed, count = pickle.loads(file.read_bytes())
    benchmark = open_benchmark(plugin, sandbox)
    file.with_suffix(".made").touch()
    file.with_suffix(".json").write_text(json.dumps(_describe(benchmark, seed, count)), "utf-8")


def _portable(plugin: Any) -> Any:
    """A class is named by its file where its module's name would mean nothing to another process."""
    module = inspect.getmodule(plugin) if isinstance(plugin, type) else None
    if module and (file := getattr(module, "__file__", None)) and module.__name__.startswith(FILE_MODULES):
        return f"{file}:{plugin.__qualname__}"
    return plugin


def _packed(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Skipped(f"It cannot be sent to a new process ({error}). Check it as file.py:Class.") from None
