"""`synth`: a teacher plays a made-up world, and its verified solves are kept."""

import os
from typing import Any

from tracegym.core.episode import StoreSpec
from tracegym.core.errors import InputError
from tracegym.core.protocols import Model, ModelWrapper
from tracegym.core.specs import ModelSpec
from tracegym.evaluation.results import Evaluation
from tracegym.pipeline.episodes import EpisodeOptions, Episodes, Meter

#: Options of `collect` with which a kept trace would be unverified, altered, or held out of training.
NOT_FOR_SYNTH = {"keep_solved", "verifier", "split", "redact", "redact_pattern", "evolved_prompt"}


class SynthOptions(EpisodeOptions):
    """The flags of `tracegym synth`."""

    keep_solved: bool = True
    evolved_prompt: bool = False


class _Synthetic(ModelWrapper):
    origin = "synthetic"


class _SyntheticEpisodes(Episodes):
    def _wrapped(self, policy: Model, meter: Meter) -> Model:
        return _Synthetic(policy)


def check(manifest: str | os.PathLike[str], model: ModelSpec, options: SynthOptions) -> Episodes:
    return _SyntheticEpisodes("world:" + os.fspath(manifest).removeprefix("world:"), model, options)


def synth(
    manifest: str | os.PathLike[str],
    model: ModelSpec,
    *,
    store: StoreSpec,
    resume: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Run a teacher on a world's train split, and store each solve once, with the origin `synthetic`.

    `manifest` is a file or a shipped world's name. `options` are the flags of `tracegym synth`.
    """
    for name in sorted(NOT_FOR_SYNTH & options.keys()):
        raise InputError(f"synth has no option {name}. Use collect on the benchmark world:{manifest}.")
    return check(manifest, model, SynthOptions(**options)).run(store, None, resume)
