"""The data report: what SFT will learn from, and how long that will take."""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import torch

from tracegym.core.errors import spelt_out
from tracegym.core.settings import SFTSettings
from tracegym.core.trajectory import Trajectory
from tracegym.core.verifiers import MOST_CHOICES, choices_among, label_key
from tracegym.trainers.data_report import DataReport, Duplicates, Lengths
from tracegym.trainers.examples import Examples, WhyNot, sha256_of
from tracegym.trainers.policy import Policy
from tracegym.trainers.sft.dataset import RunSummary, SFTDataset
from tracegym.trainers.trees import Example, Tree

_SAMPLED_BATCHES = 25
#: A shorter run would feel the cost of timing a whole batch, so only this many tokens are timed.
_LONG_RUN_UPDATES = 50
_FEW_TOKENS = 64


def prepare_dataset(
    policy: Policy,
    trajectories: Iterable[Trajectory],
    settings: SFTSettings,
    why_not: WhyNot | None = None,
    *,
    dry_run: bool = False,
) -> tuple[SFTDataset, DataReport]:
    """Changes neither the weights nor any random state."""
    limit = min(settings.max_length, policy.model.context)
    dataset = SFTDataset(trajectories, policy.model.chat, limit, settings, why_not)
    known, lengths = dataset.known, sorted(dataset.known.lengths) or [0]
    updates = settings.epochs * math.ceil(len(dataset) / settings.batch_size)
    whole = dry_run or updates >= _LONG_RUN_UPDATES
    each = _seconds_for_an_update(policy, known, settings, whole) if known.groups else None
    labels = _labels([*dataset.kept, *dataset.unused])
    kept, dropped = labels[: len(dataset)], labels[len(dataset) :]
    shown = [label for label, _ in Counter(filter(None, labels)).most_common(MOST_CHOICES)]
    too_long = sum(length > limit for length in lengths)
    return dataset, DataReport(
        kept=dataset.amount,
        dropped={**known.left_out, **known.dropped},
        labels=_counts(kept, shown),
        labels_dropped=_counts(dropped, shown),
        other_labels=sum(bool(label) and label not in shown for label in kept),
        unlabelled=kept.count(""),
        duplicates=_duplicates(dataset, kept),
        lengths=Lengths(
            median=lengths[len(lengths) // 2],
            p95=lengths[math.ceil(0.95 * len(lengths)) - 1],
            longest=lengths[-1],
            context=policy.model.context,
            limit=limit,
            too_long=round(too_long * len(dataset) / dataset.sampled) if dataset.sampled else too_long,
        ),
        updates=updates,
        estimated_seconds=each and updates * each,
        sampled=dataset.sampled,
    )


def _labels(runs: Sequence[RunSummary]) -> list[str]:
    """Each run's label in one spelling, or "". Solved runs' own answers count where they are choices."""
    both = [run.label or run.answer for run in runs]
    spelt = dict[str, str]()
    labels = both if choices_among(filter(None, both)) else [run.label for run in runs]
    return [label and spelt.setdefault(label_key(label), label) for label in labels]


def _counts(labels: Sequence[str], shown: Sequence[str]) -> dict[str, int]:
    counts = Counter(spelt_out(label, 80) for label in labels if label in shown)
    return dict(counts.most_common())


def _duplicates(dataset: SFTDataset, labels: Sequence[str]) -> Duplicates:
    by_task, groups = defaultdict[str, list[str]](list), dataset.known.groups
    for run, label in zip(dataset.kept, labels, strict=True):
        if run.task is not None:
            by_task[run.task].append(label)
    return Duplicates(
        identical=len(groups) - len(set(map(sha256_of, groups))),
        repeated_tasks=sum(len(each) - 1 for each in by_task.values()),
        conflicting_labels=sum(len(set(each) - {""}) > 1 for each in by_task.values()),
    )


def _seconds_for_an_update(policy: Policy, examples: Examples, settings: SFTSettings, whole: bool) -> float:
    """The time of a middling batch or of its start, scaled by nodes to the mean of a sample of batches."""
    size, groups = settings.batch_size, examples.groups
    drawn = random.Random(settings.seed).sample(groups, min(len(groups), size * _SAMPLED_BATCHES))
    batches = [
        policy.pack([example for group in drawn[at : at + size] for example in group])
        for at in range(0, len(drawn), size)
    ]
    timed = sorted(batches, key=_nodes)[len(batches) // 2]
    if not whole:
        timed = _start_of(timed[0], _FEW_TOKENS)
    # Dropout is off, so the passes draw no random number.
    with policy.model.updating():
        try:
            if whole or policy.network.device.type != "cpu":
                _time(policy, timed)  # the first pass also sets up kernels and memory
            seconds = _time(policy, timed)
        finally:
            policy.clear_gradient()
            policy.network.eval()
    return seconds * fmean(map(_nodes, batches)) / _nodes(timed)


def _start_of(tree: Tree, count: int) -> list[Tree]:
    tokens = tree.trie.tokens[:count]
    return [Tree([Example(tokens, tokens[:1])])]


def _nodes(trees: Sequence[Tree]) -> int:
    return sum(len(tree.trie) for tree in trees)


@torch.enable_grad()
def _time(policy: Policy, trees: Sequence[Tree]) -> float:
    started = time.perf_counter()
    policy.gradient(trees, _forward_and_backward)
    return time.perf_counter() - started


def _forward_and_backward(policy: Policy, tree: Tree) -> float:
    loss = policy.logprobs(tree).mean()
    torch.autograd.backward(loss)
    return loss.item()  # waits for a GPU to finish
