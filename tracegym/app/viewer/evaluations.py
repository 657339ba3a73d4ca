"""Finds the evaluations that belong to a store, and sets two of them side by side."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tracegym.app.viewer.source import Source, id_of, key_of
from tracegym.core.errors import InputError
from tracegym.evaluation.caveats import Outcomes, differences
from tracegym.evaluation.comparison import Comparison
from tracegym.evaluation.results import Evaluation, TaskResult
from tracegym.pipeline.compare import read_result
from tracegym.recorders.sqlite import search

_STAGES = {
    "base": "before training",
    "sft": "after imitation",
    "dagger": "after corrections",
    "grpo": "after practice",
    "evolve": "with an evolved prompt",
}
_RULES = (
    "benchmark",
    "split",
    "seed",
    "difficulty",
    "max_turns",
    "max_tokens",
    "timeout",
    "context",
    "verifier",
)
#: A larger file that merely lies beside the store is not opened.
_MOST_BYTES = 32 << 20


def marks_on(evaluation: Evaluation) -> list[dict[str, str]]:
    """What a reader must know before believing its rate."""
    outcomes = Outcomes.of(evaluation)
    return [each._asdict() for each in (*outcomes.caveats(), *outcomes.gaps())]


def paired(a: Evaluation, b: Evaluation) -> Comparison:
    return Comparison.of(Outcomes.of(a), Outcomes.of(b))


class Evaluations:
    """Those that were named, those of a run's folder, and files beside the store whose episodes it has."""

    def __init__(self, source: Source, given: Sequence[str]) -> None:
        self._source, self._given = source, [Path(each).expanduser() for each in given]
        self._files: dict[Path, tuple[object, dict[str, Evaluation]]] = {}
        self._sets: tuple[list[tuple[str, Evaluation]], list[list[str]]] = [], []
        for path in self._given:
            _evaluations_in(path)

    def listed(self) -> list[dict[str, Any]]:
        """In sets whose members can be compared."""
        found = self._all()
        return [
            {"about": _about(found[names[-1]]), "evaluations": [_head(name, found[name]) for name in names]}
            for names in self._alike(found)
        ]

    def compared(self, a: str | None, b: str | None, task: str | None) -> dict[str, Any]:
        """B against A: the last two that can be compared, unless others are named."""
        found = self._all()
        page: dict[str, Any] = {"names": list(found), "sets": self.listed()}
        if missing := {a, b} - {None, *found}:
            raise InputError(f"There is no evaluation {missing.pop()!r}. Choose from {', '.join(found)}.")
        pairs = [pair for names in self._alike(found) for pair in combinations(names, 2)]
        pairs = [*((later, earlier) for earlier, later in pairs), *pairs]  # in their order, if that fits
        fitting = [pair for pair in pairs if a in (None, pair[0]) and b in (None, pair[1])]
        if fitting:
            a, b = fitting[-1]
        if a is None or b is None:
            return page
        page |= {"a": _head(a, found[a]), "b": _head(b, found[b])}
        try:
            comparison = paired(found[a], found[b])
        except InputError as error:
            return page | {"refusal": str(error)}
        changed = [*comparison.gained_tasks, *comparison.lost_tasks]
        task = id_of(task) if task else next(iter(changed), found[b].results[0].task)
        sides = [_attempts(found[name], task) for name in (a, b)]
        if not any(sides):
            raise InputError(f"Neither evaluation has the task {task!r}. Choose one from their lists.")
        # Of several attempts, one that shows the change.
        shown = [_one(sides[0], task not in comparison.gained_tasks)]
        shown += [_one(sides[1], task not in comparison.lost_tasks)]
        same = dict.fromkeys(each.task for each in found[b].results).keys() - changed
        lists = {"gained": comparison.gained_tasks, "lost": comparison.lost_tasks, "unchanged": sorted(same)}
        return page | {
            "comparison": comparison.model_dump(exclude={"gained_tasks", "lost_tasks"}),
            "differences": differences(Outcomes.of(found[a]), Outcomes.of(found[b])),
            "tasks": {kind: [{"id": id, "key": key_of(id)} for id in ids] for kind, ids in lists.items()},
            "task": task,
            "shown": [each and self._attempt(each) for each in shown],
        }

    def _all(self) -> dict[str, Evaluation]:
        folder, found = self._source.folder, dict[str, Evaluation]()
        near = sorted([*folder.glob("*.json"), *folder.glob("evaluations/*.json")], key=_stamp)
        for path in [*(each for each in near if _stamp(each)[1] < _MOST_BYTES), *self._given]:
            if self._files.get(path, (None,))[0] != _stamp(path):
                self._files[path] = _stamp(path), {}
                with suppress(InputError):
                    self._files[path] = _stamp(path), _evaluations_in(path)
            for name, each in self._files[path][1].items():
                known = any(each.results == other.results for other in found.values())
                if not known and (path in self._given or self._is_ours(each)):
                    names = name, f"{path.parent.name}/{name}", f"{path}: {name}"
                    found[next((free for free in names if free not in found), names[-1])] = each
        rank = {name: at for at, name in enumerate(_STAGES)}
        return dict(sorted(found.items(), key=lambda item: rank.get(item[0], len(rank))))

    def _alike(self, found: dict[str, Evaluation]) -> list[list[str]]:
        """Their names, in sets that had the same tasks, limits and verifier."""
        asked, kept = [*found.items()], self._sets
        if kept[0] != asked:
            outcomes, sets = {name: Outcomes.of(each) for name, each in asked}, list[list[str]]()
            for name, own in outcomes.items():
                fits = (names for names in sets if all(_comparable(outcomes[each], own) for each in names))
                if names := next(fits, None):
                    names.append(name)
                else:
                    sets.append([name])
            kept = self._sets = asked, sets
        return kept[1]

    def _is_ours(self, evaluation: Evaluation) -> bool:
        with self._source.reading() as store:
            return search.has_held_any(store, [each.trajectory for each in evaluation.results])

    def _attempt(self, result: TaskResult) -> dict[str, Any]:
        """With the outcome that the evaluation counted, which a later label does not change."""
        with self._source.reading() as store:
            key = key_of(result.trajectory) if store.has(result.trajectory) else None
        return {"key": key, "outcome": result.outcome, "status": result.status}


def _comparable(a: Outcomes, b: Outcomes) -> bool:
    try:
        return not differences(a, b) and bool(Comparison.of(a, b))
    except InputError:
        return False


def _about(evaluation: Evaluation) -> dict[str, Any]:
    """What tells one set from another."""
    settings = {name: evaluation.settings.get(name) for name in _RULES}
    return {name: value for name, value in settings.items() if value not in (None, [])} | {
        "tasks": evaluation.tasks
    }


def _evaluations_in(path: Path) -> dict[str, Evaluation]:
    """A run's `report.json` holds one for each stage."""
    value, fields, cause = read_result(path), Evaluation.model_fields.keys(), "it has no results"
    try:
        named = (
            {str(each["name"]): each for each in value["stages"]} if "stages" in value else {path.stem: value}
        )
        found = {
            name: Evaluation(**{key: each[key] for key in each.keys() & fields})
            for name, each in named.items()
        }
        if found := {name: each for name, each in found.items() if each.results}:
            return found
    except ValidationError as error:
        cause = f"{'.'.join(map(str, (first := error.errors()[0])['loc']))}: {first['msg']}"
    except (LookupError, TypeError, AttributeError):
        pass
    raise InputError(f"{path} is not an evaluation ({cause}). Give a file that `tracegym eval --out` wrote.")


def _stamp(path: Path) -> tuple[int, int]:
    with suppress(OSError):
        if os.path.isfile(path):  # noqa: PTH113
            return (file := path.stat()).st_mtime_ns, file.st_size
    return 0, _MOST_BYTES


def _attempts(evaluation: Evaluation, task: str) -> list[TaskResult]:
    return [each for each in evaluation.results if each.task == task]


def _one(attempts: list[TaskResult], solved: bool) -> TaskResult | None:
    return min(attempts, key=lambda each: each.solved != solved, default=None)


def _head(name: str, evaluation: Evaluation) -> dict[str, Any]:
    rate = evaluation.model_dump(include={"tasks", "solved", "rate", "ci95"})
    about = {"name": name, "meaning": _STAGES.get(name), "model": evaluation.settings.get("model")}
    return rate | about | {"marks": marks_on(evaluation), "agreement": evaluation.agreement is not None}
