"""`collect`: a teacher plays a benchmark's tasks, and its scored runs are stored."""

from typing import Any

from tracegym.core.episode import StoreSpec
from tracegym.core.specs import ModelSpec
from tracegym.evaluation.results import Evaluation
from tracegym.pipeline.agents import BenchmarkSpec
from tracegym.pipeline.episodes import EpisodeOptions, Episodes


class CollectOptions(EpisodeOptions):
    """The flags of `tracegym collect`."""


def check(benchmark: BenchmarkSpec, model: ModelSpec | None, options: CollectOptions) -> Episodes:
    return Episodes(benchmark, model, options)


def collect(
    benchmark: BenchmarkSpec,
    model: ModelSpec,
    *,
    store: StoreSpec,
    resume: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Run and score tasks, and keep the trajectories. `options` are the flags of `tracegym collect`.

    An interrupted run goes on where it stopped. With `resume=True` so does a finished one; with False, none.
    """
    return check(benchmark, model, CollectOptions(**options)).run(store, None, resume)
