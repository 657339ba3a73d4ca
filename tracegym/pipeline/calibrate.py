"""`calibrate`: sets the confidence below which a checkpoint's calls fall back to a larger model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from tracegym.core.checkpoint import FILE, Calibration, Checkpoint
from tracegym.core.episode import FanOut
from tracegym.core.errors import InputError, TracegymError
from tracegym.core.noun import Settings
from tracegym.core.settings import SamplerSettings
from tracegym.core.stored import RecordedCalls
from tracegym.evaluation.calibration import Call, threshold_for
from tracegym.evaluation.results import TaskResult
from tracegym.pipeline import evaluate
from tracegym.pipeline.agents import AgentSettings, BenchmarkSpec
from tracegym.pipeline.episodes import Episodes
from tracegym.pipeline.models import Location, hf_name, local_folder

#: The settings of a checkpoint's evaluation with which it is asked, here and in front of a fallback.
DEPLOYED = ("max_tokens", "context", "reasoning_effort", "chat_template_kwargs")


class Promise(Settings):
    agreement: float = Field(
        default=0.98, gt=0, lt=1, description="How often the replies that are kept must agree, at least."
    )


class CalibrateOptions(Promise, SamplerSettings):
    """The flags of `tracegym calibrate`."""

    verifier: str | Callable[..., Any] | None = AgentSettings.model_fields["verifier"]  # type: ignore[assignment]
    tasks: int | None = Field(default=None, ge=1, description="Left out: 1,000, or a finite split whole.")


class _Validation(evaluate.EvalOptions):
    split: str = "validation"
    USUAL_TASKS = 1000


def calibrate(checkpoint: Location, benchmark: BenchmarkSpec, **options: Any) -> Calibration:
    """Set its threshold on the validation split, and store that with it.

    Each task must be one model call, as on `steps:`. `options` are the flags of `tracegym calibrate`.
    """
    chosen, folder = CalibrateOptions(**options), local_folder(hf_name(checkpoint))
    if not (folder and (folder / FILE).is_file()):
        raise InputError(f"{checkpoint} is not a checkpoint. Give the folder that a training wrote.")
    if chosen.context:
        raise InputError("A checkpoint is deployed with the context of its evaluation. Leave out context.")
    evaluated = (Checkpoint.read(folder).evaluation or {}).get("settings") or {}
    given = {name: value for name, value in chosen if name != "agreement" and value is not None}
    deployed = {name: evaluated[name] for name in DEPLOYED if name in evaluated}
    asked = evaluate.check(benchmark, folder, _Validation(**deployed | given))
    found = calibration_of(scored(asked), free_text_results(asked, folder), chosen.agreement)
    return store_calibration(folder, found)


def scored(episodes: Episodes, out: Path | None = None) -> list[TaskResult]:
    """The results on tasks that the model was not trained on.

    An episode that could not be scored might have been a mistake, so no promise can rest on the others.
    """
    nowhere = FanOut([])  # the options may be a recipe's, which ask for a store to redact
    evaluation = episodes.run(nowhere, out, resume=True if out else None)
    learnt = set(evaluation.overlap.tasks if evaluation.overlap else ())
    results = [each for each in evaluation.results if each.task not in learnt]
    for each in results:
        if each.outcome is None:
            raise TracegymError(f"The call {each.task} could not be scored. Try again. {each.error}")
        if each.turns > 1:
            raise InputError(
                f"The task {each.task} took {each.turns} model calls, and a threshold is set on single ones. "
                "Record the app, and give --benchmark steps:STORE."
            )
    return results


def free_text_results(judged: Episodes, folder: Path, out: Path | None = None) -> list[TaskResult]:
    """On the split's calls that `judged` leaves out. A deployed model gets those too, and may be sure."""
    benchmark, options = judged.setup.benchmark, evaluate.EvalOptions(**dict(judged.options))
    tasks = benchmark.free_text(options.split) if isinstance(benchmark, RecordedCalls) else []
    return scored(evaluate.check(benchmark, folder, options, tasks), out) if tasks else []


def calibration_of(judged: Sequence[TaskResult], free: Sequence[TaskResult], agreement: float) -> Calibration:
    """Free text is kept only where all that was recorded could be judged, and some of the model's agreed."""
    results = [*judged, *free]
    free_text = not free and any(each.flaw == "free_text" and each.solved for each in judged)
    usable = (None, "free_text") if free_text else (None,)
    calls = [
        Call(each.group or each.task, each.confidence if each.flaw in usable else None, each.solved)
        for each in results
    ]
    return threshold_for(calls, agreement).model_copy(update={"free_text": free_text})


def store_calibration(folder: Path, calibration: Calibration) -> Calibration:
    Checkpoint.read(folder).model_copy(update={"calibration": calibration}).write(folder)
    return calibration
