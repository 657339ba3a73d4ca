"""The runs that SFT learns from: in memory when they are few, else read from the store as needed."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

from tracegym.core.chat import ChatFormat
from tracegym.core.settings import SFTSettings
from tracegym.core.splits import likeness
from tracegym.core.stored import Catalogue
from tracegym.core.trajectory import Task, Trajectory
from tracegym.trainers.data_report import Amount
from tracegym.trainers.examples import Examples, WhyNot, amount_of, tokenise
from tracegym.trainers.trees import Example

#: The most that is tokenised before training starts. What is left out gets a quarter, for each reason.
MOST_RUNS = 2000
MOST_TOKENS = 4_000_000
#: A sample only feeds the report, so it ends once this many runs have a step to learn.
SAMPLED_RUNS = 300
_LONGEST_LABEL = 500


class RunSummary(NamedTuple):
    """What the data report needs of a run."""

    id: str
    label: str
    #: Its own answer, if that solved the task.
    answer: str
    #: Equal for runs of one task.
    task: str | None

    @classmethod
    def of(cls, run: Trajectory) -> Self:
        label = (run.score.answer or "").strip() if run.score else ""
        answer = (run.answer or "").strip()[:_LONGEST_LABEL] if run.solved else ""
        # A benchmark's tasks may share a prompt and differ in their files.
        generated = run.origin in ("expert", "synthetic") or "stage" in run.tags
        task = None if run.task is None else run.task.id if generated else likeness(run.task)
        return cls(run.id, label, answer, task)


class SFTDataset:
    """`dataset[i]` is the examples of one run. Only a `Catalogue` can be streamed."""

    def __init__(
        self,
        runs: Iterable[Trajectory],
        chat: ChatFormat,
        limit: int,
        settings: SFTSettings,
        why_not: WhyNot | None = None,
    ) -> None:
        self._tokenise = partial(tokenise, chat=chat, max_length=limit, agents=settings.agent)
        self._runs, self._seed = runs, settings.seed
        #: How many runs `known` holds, when it is a sample of them.
        self.sampled: int | None = None
        self.kept: list[RunSummary] = []
        self.unused: list[RunSummary] = []
        if isinstance(runs, Catalogue):
            self.known = self._scan(runs, why_not)
        else:
            self.known = self._tokenise(runs, why_not=why_not)
        self.amount = amount_of(
            [each for group in self.known.groups for each in group], len(self.known.groups)
        )
        if self.sampled:
            scale = len(self.kept) / self.sampled
            self.amount = self.amount.times(scale)
            self.known.dropped = {why: each.times(scale) for why, each in self.known.dropped.items()}
        else:
            self.kept = [*map(RunSummary.of, self.known.kept)]
            self.unused += map(RunSummary.of, self.known.unused)

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> list[Example]:
        """Empty for a streamed run that has no step to learn, or was deleted."""
        if not (self.sampled and isinstance(self._runs, Catalogue)):
            return self.known.groups[index]
        run = self._runs.read(self.kept[index].id)
        return next(iter(self._tokenise([run] if run else []).groups), [])

    def tasks(self) -> Iterator[Task]:
        kept = {each.id for each in self.kept}
        runs = self._runs.outlines() if isinstance(self._runs, Catalogue) else self.known.kept
        return (run.task for run in runs if run.task and run.id in kept)

    def _scan(self, runs: Catalogue, why_not: WhyNot | None) -> Examples:
        left_out = defaultdict[str, list[str]](list)
        for outline in runs.outlines():
            if reason := why_not and why_not(outline):
                left_out[reason].append(outline.id)
            (self.unused if reason else self.kept).append(RunSummary.of(outline))
        ids = [each.id for each in self.kept]
        known, read = self._read(runs, ids if len(ids) <= MOST_RUNS else [], MOST_TOKENS)
        if read < len(ids):
            known, self.sampled = self._read(runs, self._sample(ids, MOST_RUNS), MOST_TOKENS, SAMPLED_RUNS)
        most = (SAMPLED_RUNS if self.sampled else MOST_RUNS) // 4
        for reason, ids in left_out.items():
            counted, read = self._read(runs, self._sample(ids, most), MOST_TOKENS // 4, reason=reason)
            amount = counted.left_out.get(reason, Amount()).times(len(ids) / read)
            known.left_out[reason] = amount.model_copy(update={"trajectories": len(ids)})
        return known

    def _sample(self, ids: Sequence[str], most: int) -> list[str]:
        return random.Random(self._seed).sample(ids, min(len(ids), most))

    def _read(
        self,
        runs: Catalogue,
        ids: Sequence[str],
        most_tokens: int,
        most_kept: float = math.inf,
        reason: str | None = None,
    ) -> tuple[Examples, int]:
        """The first of these runs, and how many they are."""
        examples, read = Examples(), 0
        while read < len(ids) and examples.tokens < most_tokens and len(examples.groups) < most_kept:
            if run := runs.read(ids[read]):
                self._tokenise([run], why_not=lambda _: reason, into=examples)
            read += 1
        return examples, read
