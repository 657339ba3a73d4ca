"""What SFT will learn from, and what it leaves out."""

from collections.abc import Iterator, Mapping
from datetime import timedelta

from tracegym.core.noun import Noun


class Amount(Noun):
    """Each step's prompt counts in full. A run with a step that is kept counts as kept."""

    trajectories: int = 0
    steps: int = 0
    tokens: int = 0
    #: The part of `tokens` that the loss is on.
    reply_tokens: int = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(**{name: count + getattr(other, name) for name, count in self})

    def times(self, scale: float) -> "Amount":
        return Amount(**{name: round(count * scale) for name, count in self})


class Lengths(Noun):
    """Tokens in a step, over the selected steps: those that are too long are included."""

    median: int
    p95: int
    longest: int
    context: int
    #: The smaller of the context and `max_length`.
    limit: int
    too_long: int


class Duplicates(Noun):
    """Among the kept trajectories. They are all trained on."""

    #: Trajectories with the very tokens of an earlier one.
    identical: int
    #: Trajectories whose task asks what an earlier one's does.
    repeated_tasks: int
    #: Tasks that ask the same and have different labels.
    conflicting_labels: int


class DataReport(Noun):
    kept: Amount
    #: By reason.
    dropped: dict[str, Amount]
    #: For the commonest labels: how many trajectories are kept, and how many dropped.
    labels: dict[str, int]
    labels_dropped: dict[str, int]
    #: Kept trajectories with a rarer label, and with none.
    other_labels: int
    unlabelled: int
    duplicates: Duplicates
    lengths: Lengths
    updates: int
    #: From a timed forward and backward pass. None when nothing is kept.
    estimated_seconds: float | None
    #: For a store that is streamed: how many of its runs were read. Steps and tokens are scaled from those.
    sampled: int | None = None

    def text(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield "trajectories   steps      tokens  in replies"
        rows = {"kept": self.kept} | {f"dropped: {why}": amount for why, amount in self.dropped.items()}
        for name, row in rows.items():
            yield f"{row.trajectories:>12,} {row.steps:>7,} {row.tokens:>11,} {row.reply_tokens:>11,}  {name}"
        if self.sampled:
            yield f"Streamed. Steps, tokens and identical runs go by a sample of {self.sampled:,}."
        rest = {"(rarer labels)": self.other_labels, "(no label)": self.unlabelled}
        if (kept := self.kept.trajectories) > self.unlabelled:
            yield f"Labels kept: {_shares(self.labels | {k: n for k, n in rest.items() if n}, kept)}."
        if lost := [label for label in self.labels_dropped if not self.labels.get(label)]:
            yield f"No trajectory is kept for: {', '.join(lost)}."
        same, lengths = self.duplicates, self.lengths
        yield (
            f"Duplicates: {same.identical} identical trajectories, {same.repeated_tasks} repeats of a task, "
            f"{same.conflicting_labels} tasks with conflicting labels."
        )
        yield (
            f"Tokens in a step: median {lengths.median:,}, 95% up to {lengths.p95:,}, longest "
            f"{lengths.longest:,}. The model holds {lengths.context:,}; "
            f"{lengths.too_long} steps pass the limit of {lengths.limit:,}."
        )
        if self.estimated_seconds is not None:
            time = timedelta(seconds=max(1, round(self.estimated_seconds)))
            yield f"Time: about {time} for {self.updates} updates, going by one timed pass."


def _shares(counts: Mapping[str, int], total: int) -> str:
    return ", ".join(f"{name} {count} ({count / total:.0%})" for name, count in counts.items() if count)
