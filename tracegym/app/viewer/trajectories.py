"""The list of trajectories, and one of them as a transcript."""

from typing import Any

from tracegym.app.transcript import passages
from tracegym.app.viewer.source import Source, key_of
from tracegym.core.settings import SFTSettings
from tracegym.core.splits import is_left_out
from tracegym.core.trajectory import Trajectory
from tracegym.recorders.catalogue import catalogue_of
from tracegym.recorders.sqlite import search, trainings
from tracegym.recorders.sqlite.labels import choices_without
from tracegym.trainers.sft.selection import Selection

_PREVIEW = 160


def listed(source: Source, filters: search.Filters) -> dict[str, Any]:
    with source.reading() as store:
        page = search.page(store, filters)
        empty = not page.total and not len(store)
    lines = [head_of(run) | {"turns": turns, "match": match} for run, turns, match in page.lines]
    return page._asdict() | {"lines": lines, "empty": empty, "page": search.PAGE}


def choices(source: Source) -> dict[str, list[str]]:
    return source.cached("choices", search.choices)


def head_of(run: Trajectory) -> dict[str, Any]:
    return {
        "key": key_of(run.id),
        "id": run.id,
        "task": run.task and run.task.id,
        "prompt": run.task and run.task.text[:_PREVIEW],
        "status": run.status,
        "outcome": run.score and run.score.outcome,
        "started_at": run.started_at,
        "stage": run.tags.get("stage"),
        "left_out": is_left_out(run.tags),
        "is_rollout": is_grpo_rollout(run),
    }


def transcript(source: Source, key: str) -> dict[str, Any]:
    run = source.trajectory(key)
    *parts, unseen = passages(run)
    steps = [
        {
            "given": given,
            "reply": reply,
            "seconds": step.seconds,
            "tokens": step.usage and step.usage.completion_tokens,
        }
        for step, given, reply in zip(run.steps, parts[::2], parts[1::2], strict=True)
    ]
    last = run.steps[-1].output.content if run.steps else None
    return head_of(run) | {
        "prompt": run.task and run.task.text,
        "facts": run.task and run.task.model_dump(include={"family", "difficulty", "split"}),
        "choices": (run.task and run.task.choices) or [],
        "origin": run.origin,
        "tags": run.tags,
        "models": [*dict.fromkeys(step.model for step in run.steps if step.model)],
        "steps": steps,
        "unseen": unseen,
        "answer": None if run.answer == last else run.answer,
        "error": run.error,
        "score": run.score and run.score.model_dump(),
        "missed_choices": choices_without(run, run.score.answer) if run.score and run.score.answer else [],
        "read_only": source.why_read_only(),
    }


def is_grpo_rollout(run: Trajectory) -> bool:
    return run.tags.get("stage") == "rollout" and "step" in run.tags


def sft_settings(source: Source) -> tuple[SFTSettings, bool]:
    """Those of the store's latest SFT, or else the defaults, and which of the two they are."""
    with source.reading() as store:
        used = [each.settings for each in trainings.read(store) if each.trainer == "sft" and each.settings]
    given = (
        {name: value for name, value in used[-1].items() if name in SFTSettings.model_fields} if used else {}
    )
    return SFTSettings(**given), bool(used)


def selection(source: Source, key: str) -> dict[str, Any]:
    """Whether SFT would train on the run, as SFT's own choice has it."""
    run, (settings, used) = source.trajectory(key), sft_settings(source)
    if run.task and (run.task.recorded_in or not run.task.split):  # the store's other runs then have a say
        name = f"choice {settings.model_dump_json()}"
        choice = source.cached(
            name,
            lambda store: Selection(catalogue_of(store).outlines(), settings, verified=store.has_verifier()),
        )
    else:
        choice = Selection([run], settings)
    return {"why_not": choice.why_not(run), "settings_of_last_sft": used}
