"""What the checks found."""

from collections import Counter
from typing import Literal, Self

from pydantic import computed_field

from tracegym.core.noun import Noun

Status = Literal["passed", "failed", "skipped"]
#: The first check of every kind.
LOADS = "loads"


class Check(Noun):
    kind: str
    name: str
    status: Status
    #: What was tried, why it failed, or why it was skipped.
    detail: str = ""
    remedy: str = ""

    @classmethod
    def unloaded(cls, kind: str, error: Exception) -> Self:
        remedy = "Correct the plugin's code, or install what it imports."
        return cls(kind=kind, name=LOADS, status="failed", detail=str(error), remedy=remedy)


class Report(Noun):
    plugin: str
    checks: list[Check]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """No check failed, and not all were skipped."""
        ran = any(each.status == "passed" and each.name != LOADS for each in self.checks)
        return ran and not self.failures

    @property
    def failures(self) -> list[Check]:
        return [each for each in self.checks if each.status == "failed"]

    def text(self) -> str:
        lines = []
        for kind in dict.fromkeys(each.kind for each in self.checks):
            lines.append(f"The {kind} {self.plugin}")
            for each in (each for each in self.checks if each.kind == kind):
                status = "FAILED" if each.status == "failed" else each.status
                detail = " ".join(each.detail.split())
                lines.append(f"  {status:<8} {each.name}" + (f": {detail}" if detail else ""))
                lines += [f"{'':<11}Remedy: {each.remedy}"] * bool(each.remedy)
        counts = Counter(each.status for each in self.checks)
        lines.append(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped.")
        return "\n".join(lines)


class Failed(Exception):
    """Raised by a check."""

    def __init__(self, why: str, remedy: str) -> None:
        super().__init__(why)
        self.remedy = remedy


class Skipped(Exception):
    """Raised, with the reason, by a check that cannot tell."""


def shown(value: object) -> str:
    """A plugin's value, for a message."""
    text = repr(value)
    return text if len(text) <= 120 else text[:120] + "..."
