"""Makes SFT's examples, and the data report on them."""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import torch

from tracegym.core.answers import MOST_CHOICES, choices_among, label_key
from tracegym.core.data_report import DataReport, Duplicates, Lengths, spelt_out
from tracegym.core.splits import likeness
from tracegym.core.training import SFTSettings
from tracegym.core.trajectory import Trajectory
from tracegym.trainers.examples import Examples, WhyNot, amount_of, sha256_of, tokenise
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import Example, Tree

_SAMPLED_BATCHES = 25
#: A shorter run would feel the cost of timing a whole batch, so only this many tokens are timed.
_LONG_RUN_UPDATES = 50
_FEW_TOKENS = 64


def survey(
    policy: Policy,
    trajectories: Iterable[Trajectory],
    settings: SFTSettings,
    why_not: WhyNot | None = None,
    *,
    dry_run: bool = False,
) -> tuple[Examples, DataReport]:
    """Changes neither the weights nor any random state."""
    limit = min(settings.max_length, policy.model.context)
    examples = tokenise(trajectories, policy.model.chat, limit, settings.agent, why_not)
    groups, lengths = examples.groups, sorted(examples.lengths) or [0]
    updates = settings.epochs * math.ceil(len(groups) / settings.batch_size)
    whole = dry_run or updates >= _LONG_RUN_UPDATES
    each = _seconds_for_an_update(policy, examples, settings, whole) if groups else None
    labels = _labels([*examples.kept, *examples.unused])
    kept, dropped = labels[: len(groups)], labels[len(groups) :]
    shown = [label for label, _ in Counter(filter(None, labels)).most_common(MOST_CHOICES)]
    return examples, DataReport(
        kept=amount_of([example for group in groups for example in group], len(groups)),
        dropped={**examples.left_out, **examples.dropped},
        labels=_counts(kept, shown),
        labels_dropped=_counts(dropped, shown),
        other_labels=sum(bool(label) and label not in shown for label in kept),
        unlabelled=kept.count(""),
        duplicates=_duplicates(examples, kept),
        lengths=Lengths(
            median=lengths[len(lengths) // 2],
            p95=lengths[math.ceil(0.95 * len(lengths)) - 1],
            longest=lengths[-1],
            context=policy.model.context,
            limit=limit,
            too_long=sum(length > limit for length in lengths),
        ),
        updates=updates,
        estimated_seconds=each and updates * each,
    )


def _labels(runs: Sequence[Trajectory]) -> list[str]:
    """Each run's label in one spelling, or "". Solved runs' own answers count where they are choices."""
    given = [(run.score.answer or "").strip() if run.score else "" for run in runs]
    both = [
        label or ((run.answer or "").strip() if run.solved else "")
        for label, run in zip(given, runs, strict=True)
    ]
    spelt = dict[str, str]()
    labels = both if choices_among(filter(None, both)) else given
    return [label and spelt.setdefault(label_key(label), label) for label in labels]


def _counts(labels: Sequence[str], shown: Sequence[str]) -> dict[str, int]:
    counts = Counter(spelt_out(label, 80) for label in labels if label in shown)
    return dict(counts.most_common())


def _duplicates(examples: Examples, labels: Sequence[str]) -> Duplicates:
    by_task = defaultdict[str, list[str]](list)
    for run, label in zip(examples.kept, labels, strict=True):
        if run.task is not None:
            # A benchmark's tasks may share a prompt and differ in their files.
            generated = run.origin == "expert" or "stage" in run.tags
            by_task[run.task.id if generated else likeness(run.task)].append(label)
    return Duplicates(
        identical=len(examples.groups) - len(set(map(sha256_of, examples.groups))),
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
            if policy.network.device.type != "cpu":
                _time(policy, timed)  # the first pass also sets kernels up
            seconds = _time(policy, timed)
        finally:
            for parameter in policy.parameters():
                parameter.grad = None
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
    for tree in trees:
        loss = policy.logprobs(tree).mean()
        torch.autograd.backward(loss)
        loss.item()  # waits for a GPU to finish
    return time.perf_counter() - started
