"""The list of trajectories, and one of them as a transcript."""

from typing import Any

from tracegym.app.transcript import passages
from tracegym.app.viewer.source import Source, key_of
from tracegym.core.splits import is_left_out
from tracegym.core.trajectory import Trajectory
from tracegym.recorders.sqlite import search
from tracegym.recorders.sqlite.labels import choices_without, label_on

_PREVIEW = 160


def listed(source: Source, filters: search.Filters) -> dict[str, Any]:
    with source.reading() as store:
        page = search.page(store, filters)
        empty = not page.total and not len(store)
    lines = [head_of(run) | {"turns": turns, "match": match} for run, turns, match in page.lines]
    return page._asdict() | {"lines": lines, "empty": empty, "page": search.PAGE}


def activity(source: Source) -> list[Any]:
    with source.reading() as store:
        return search.activity(store)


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
        "agreement": is_recorded_call(run),
        "is_rollout": is_grpo_rollout(run),
    }


def transcript(source: Source, key: str) -> dict[str, Any]:
    run = source.trajectory(key)
    with source.reading() as store:
        label = label_on(store, run.id)
    *parts, unseen = passages(run)
    steps = [
        {
            "agent": step.agent,
            "model": step.model,
            "given": [each for each in given if each.kind != "agent"],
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
        "label": label and label._asdict(),
        "missed_choices": choices_without(run, run.score.answer) if run.score and run.score.answer else [],
        "read_only": source.why_read_only(),
    }


def is_recorded_call(run: Trajectory) -> bool:
    """Whether it is an episode of `steps:`, whose score is agreement with the recording and no solve."""
    return run.task is not None and run.task.id.rpartition(":")[0] == run.task.recorded_in


def is_grpo_rollout(run: Trajectory) -> bool:
    return run.tags.get("stage") == "rollout" and "step" in run.tags
