"""Puts the user's function in the place of a benchmark's verifier."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from tracegym.core.benchmark import Benchmark, Environment
from tracegym.core.errors import InputError
from tracegym.core.references import is_reference, load_reference
from tracegym.core.task import Task

#: Takes the task, the answer and the label. Gives a bool, or a number from 0 to 1. May be async.
Verifier = Callable[[Task, str, str | None], Any]


def with_verifier(benchmark: Benchmark, verifier: str | Verifier) -> Benchmark:
    """A copy of the benchmark that asks `verifier`. The label is None where the benchmark gives none."""
    function = _load(verifier)

    def verify(task: Task, environment: Environment, answer: str) -> Any:
        return function(task, answer, benchmark.label(task))

    # A copy and not a wrapper, so that it keeps its class and whatever else that offers.
    changed = copy.copy(benchmark)
    vars(changed)["verify"] = verify
    return changed


def _load(verifier: str | Verifier) -> Verifier:
    if isinstance(verifier, str) and not is_reference(verifier):
        raise InputError(f"Cannot find the verifier {verifier!r}. Write module:function or file.py:function.")
    function: Verifier = load_reference(verifier) if isinstance(verifier, str) else verifier
    try:
        inspect.signature(function).bind("task", "answer", "label")
    except (TypeError, ValueError) as error:
        name = getattr(verifier, "__name__", verifier)
        raise InputError(f"The verifier {name} must be a function of (task, answer, label).") from error
    return function
