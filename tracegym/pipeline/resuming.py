"""How every stage resumes: a hash of its inputs names a log of its progress.

A run with other inputs has another log, so it takes up nothing that was made from them.
"""

import inspect
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from tracegym.core.benchmark import Benchmark, fingerprint_of
from tracegym.core.hashing import value_hash, weights_hash
from tracegym.core.noun import Settings
from tracegym.core.protocols import as_model, unwrapped
from tracegym.core.registry import registry
from tracegym.core.specs import ModelSpec, open_model
from tracegym.core.splits import content_hash
from tracegym.core.system.log import Log
from tracegym.core.system.references import is_reference, load_reference
from tracegym.core.trajectory import Task
from tracegym.evaluation.provenance import code_hash
from tracegym.pipeline.models import hf_name, local_folder
from tracegym.rollouts.spending import Budget

FOLDER = ".tracegym-progress"
#: These options say only where and how fast the work is done, and what it may cost. A run may change them.
FREE = {
    *("ray", "vllm", "vllm_gpus", "vllm_memory", "vllm_command", "gpus", "parallel", "overlap"),
    *("concurrency", "max_cost", "input_price", "output_price"),
}
#: A training may change these too. They do not decide what it learns.
FREE_IN_TRAINING = ("timeout", "redact", "redact_pattern")


def inputs_hash(
    options: Settings, models: Iterable[ModelSpec], *more: object, free: Collection[str] = ()
) -> str:
    """Equal for runs that may share their work. `more` is whatever else decides it, as JSON values."""
    deciding = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value  # 900.0 is 900
        for name, value in options.model_dump(exclude={*FREE, *free}).items()
    }
    return value_hash(deciding, [hash_of_model(each) for each in models], more)


def open_log(folder: Path, stage: str, inputs: str) -> Log:
    """That of the run with these inputs, beside its results. A trainer's saved state shares its stem."""
    return Log(folder / FOLDER / f"{stage}-{inputs[:24]}.jsonl")


def budget_in(log: Log, cap: float | None) -> Budget:
    """It counts what all sittings of the run have spent."""
    return Budget(cap, log.get("spent"), lambda dollars: log.put((log.get("spent") or 0) + dollars, "spent"))


def unfinished(folder: Path, stage: str) -> list[Path]:
    """What runs of the stage have left in the folder, whatever their inputs."""
    return list((folder / FOLDER).glob(f"{stage}-*"))


def forget(folder: Path, stage: str) -> None:
    """Once the stage's result is saved, none of its runs can go on."""
    for path in unfinished(folder, stage):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with suppress(OSError):  # other stages' logs are in it
        (folder / FOLDER).rmdir()


def hash_of_model(model: ModelSpec) -> str:
    """Of a folder's weights. Any other model stands for itself, with what it says of its weights."""
    if name := hf_name(model):
        return weights_hash(folder) if (folder := local_folder(name)) else name
    if not isinstance(model, str | os.PathLike):
        opened = as_model(model)
        return value_hash(opened.name, opened.fingerprint, code_hash(unwrapped(opened)))
    model = os.fspath(model)
    backend = model.partition(":")[0]
    if backend not in registry().entries("model") and is_reference(model):
        return value_hash(model, code_hash(load_reference(model)))
    return hash_of_model(open_model(model)) if backend in ("litellm", "vllm") else model


def hash_of_tasks(benchmark: Benchmark, tasks: Iterable[Task]) -> str:
    def parts(task: Task) -> list[object]:
        found: list[object] = [task.id, content_hash(task), task.choices, fingerprint_of(benchmark, task)]
        with suppress(Exception):  # the benchmark's code, whose faults an episode will report
            label = None if inspect.iscoroutinefunction(benchmark.label) else benchmark.label(task)
            return [*found, str(benchmark.system_prompt_for(task)), label]
        return found

    return value_hash([value_hash(parts(task)) for task in tasks])


def known_by_name(given: object) -> bool:
    """Whether its name and file say all about it, as they do not for an instance or a closure."""
    if inspect.isclass(given) or inspect.isfunction(given):
        return "<" not in given.__qualname__ and given.__module__ != "__main__"
    return given is None or isinstance(given, str | os.PathLike)
