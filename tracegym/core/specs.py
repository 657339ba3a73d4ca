"""Turns the names and specs that users type into objects."""

import os
from pathlib import Path

from tracegym.core.benchmark import Benchmark
from tracegym.core.checkpoint import locate_model
from tracegym.core.errors import InputError
from tracegym.core.protocols import Adapter, BasicModel, BenchmarkModel, Model, as_model
from tracegym.core.registry import registry

ModelSpec = str | os.PathLike[str] | BasicModel


def full_model_spec(spec: str | os.PathLike[str]) -> str:
    """The spec with its backend: a bare id or folder means `hf:`."""
    text = os.fspath(spec)
    if text.strip() in ("", "hf:"):
        raise InputError("The model is empty. Give a Hugging Face id, a folder, or backend:name.")
    backend, colon, rest = text.partition(":")
    backends = registry().entries("model")
    if not isinstance(spec, str) or (backend not in backends and (not colon or Path(text).is_dir())):
        backend, rest, text = "hf", text, f"hf:{text}"
    if backend == "hf" and rest:
        locate_model(rest)
    return text


def open_model(spec: ModelSpec, benchmark: Benchmark | None = None) -> Model:
    model = registry().create("model", full_model_spec(spec)) if isinstance(spec, str | os.PathLike) else spec
    if isinstance(model, BenchmarkModel):
        if benchmark is None:
            raise InputError(f"The model {spec} needs a benchmark. Use it with `collect` or `eval`.")
        return as_model(model.for_benchmark(benchmark))
    if not callable(getattr(model, "complete", None)):
        raise InputError(f"{spec} is not a model: it has no `complete` method.")
    return as_model(model)


def open_benchmark(spec: str | Benchmark | type[Benchmark], sandbox: str | None = None) -> Benchmark:
    try:
        made = registry().create("benchmark", spec) if isinstance(spec, str) else spec
        benchmark = made() if isinstance(made, type) else made
    except TypeError as error:
        raise InputError(f"The benchmark {spec} cannot be made: {error}.") from error
    if not isinstance(benchmark, Benchmark):
        raise InputError(f"{spec} is not a benchmark. Subclass tracegym.Benchmark.")
    if sandbox is not None:
        benchmark.sandbox = sandbox
    if benchmark.sandbox is not None and (reason := missing_sandbox(benchmark.sandbox)):
        raise InputError(reason)
    return benchmark


def missing_sandbox(name: str) -> str | None:
    """Why the sandbox cannot run here, and how to get it."""
    missing = getattr(registry().load("sandbox", name), "missing", None)
    return missing() if missing else None


def is_adapter(made: object) -> bool:
    return all(hasattr(made, method) for method in ("model", "tools", "agent", "run"))


def open_adapter(framework: str) -> Adapter:
    made = registry().load("adapter", framework)
    if not is_adapter(made):
        names = ", ".join(registry().entries("adapter"))
        raise InputError(f"{framework} is not an adapter. Choose from {names}.")
    adapter: Adapter = made() if isinstance(made, type) else made
    return adapter
