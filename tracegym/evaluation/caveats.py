"""What a reader must know before believing a result. Every place that shows a result asks here."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from tracegym.core.overlap import Overlap
from tracegym.core.stored import RECORDED_MODEL
from tracegym.evaluation.results import Agreement
from tracegym.evaluation.statistics import Outcome, by_task

_LIMITS = ("max_turns", "max_tokens", "timeout", "context", "reasoning_effort", "chat_template_kwargs")
_MOST_NAMED = 10


class Caveat(NamedTuple):
    #: A few words, for a badge.
    name: str
    text: str


class _Named(BaseModel):
    task: str


class Outcomes(BaseModel):
    """What a comparison needs of an `Evaluation`. An older file lacks some of it."""

    results: list[Outcome]
    settings: dict[str, Any] = {}
    attempts: int = 1
    unavailable: list[_Named] = []
    unfinished: int = 0
    infra_errors: int = 0
    verifier_errors: int = 0
    overlap: Overlap | None = None
    left_out: dict[str, int] = {}
    model_text: bool = False
    unrecorded_by_tool: dict[str, int] = {}
    blocked_by_tool: dict[str, int] = {}
    confusion: dict[str, dict[str, int]] | None = None
    agreement: Agreement | None = None

    @classmethod
    def of(cls, evaluation: BaseModel) -> Self:
        return cls.model_validate(evaluation.model_dump())

    @property
    def trained_on(self) -> int:
        """How many of the scored tasks are in the model's training data."""
        return len({each.task for each in self.results} & set(self.overlap.tasks if self.overlap else ()))

    def caveats(self) -> list[Caveat]:
        """What weakens the rate of the tasks that were scored."""
        return [Caveat(*each) for each in self._caveats()]

    def gaps(self) -> list[Caveat]:
        """The episodes that are in no rate."""
        errors, skipped = self.infra_errors, len(self.unavailable)
        found = [
            ("infra errors", errors, f"{errors} attempts failed through no fault of the model"),
            ("tasks skipped", skipped, f"{skipped} tasks could not be run"),
            ("unfinished", self.unfinished, f"{self.unfinished} attempts were stopped by the spending cap"),
        ]
        return [Caveat(name, f"{text}, and are in no rate.") for name, count, text in found if count]

    def _caveats(self) -> Iterator[tuple[str, str]]:
        tasks, failed = ("calls", "disagreeing") if self.agreement else ("tasks", "unsolved")
        if reviewer := self.settings.get("reviewer"):
            yield "had a reviewer", f"The model had help: {reviewer} revised its system prompt between steps."
        if count := self.trained_on:
            text = f"{count} of the {tasks} are in the model's training data, so its rate may be too high."
            yield "training overlap", text
        if count := self.verifier_errors:
            yield "verifier errors", f"The verifier failed on {count} answers, which count as {failed}."
        if count := sum(each.cut_off for each in self.results):
            share, limit = f"{count} of {len(self.results)}", self.settings.get("max_tokens")
            yield (
                "replies cut off",
                f"In {share} attempts a reply was cut off at {limit} tokens, which fails.",
            )
        if calls := self.unrecorded_by_tool:
            text = f"{sum(calls.values())} tool calls had no recorded result, and got an error"
            yield "unrecorded calls", f"{text}: {_counts(calls)}."
        if calls := self.blocked_by_tool:
            flags = "--live-tools, --allow-host and --allow-programs"
            yield (
                "blocked calls",
                f"{sum(calls.values())} calls were blocked (see {flags}): {_counts(calls)}.",
            )
        if reasons := ", ".join(f"{count} {reason}" for reason, count in self.left_out.items()):
            yield "tasks left out", f"Some of the store's {tasks} were left out: {reasons}."
        units = [each.first.unit for each in by_task(self.results, self.attempts) if each.scored]
        if (count := len(set(units))) < len(units):
            kin = f"calls are from {count} independent runs"
            if not self.agreement:
                kin = f"tasks are repeats or parts of {count}"
            yield "repeated tasks", f"The {len(units)} {kin}, and intervals count them so."


def other_verifier(a: Outcomes, b: Outcomes) -> str | None:
    first, second = (each.settings.get("verifier") or "the default" for each in (a, b))
    return f"The verifiers differ: {first}, and then {second}." if first != second else None


def differences(a: Outcomes, b: Outcomes) -> list[str]:
    """How the rules differed between two evaluations. No limit of ours held for a recording."""
    found = [other_verifier(a, b)]
    if not any(str(each.settings.get("model")).partition(":")[0] == RECORDED_MODEL for each in (a, b)):
        for name in _LIMITS:
            if (first := a.settings.get(name)) != (second := b.settings.get(name)):
                found.append(
                    f"The limits differ: {name} was {first or 'not set'}, and then {second or 'not set'}."
                )
    return [each for each in found if each]


def _counts(by_tool: Mapping[str, int]) -> str:
    named = [f"{' '.join(name.split())} {count}" for name, count in by_tool.items()]
    return ", ".join(named[:_MOST_NAMED]) + " and others" * (len(named) > _MOST_NAMED)
