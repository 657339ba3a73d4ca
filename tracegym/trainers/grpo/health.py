"""Says in plain words when GRPO's metrics show that it is going wrong."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

History = Sequence[Mapping[str, float]]

#: One step can be bad luck.
_STEPS = 3
#: Entropy has collapsed below this share of what it was in the first steps.
_COLLAPSED = 0.1
#: Above this solve rate, a model that has stopped exploring is merely done.
_DONE = 0.9
#: The rise in reward that counts, as a share of the largest so far.
_RISE = 0.15
#: The mean difference in a token's log-probability at which a server is taken for another model.
_GAP = 0.3
_TOO_OLD = 0.25


def symptoms(history: History, *, ended: bool = False) -> Iterator[tuple[str, str]]:
    """A name and a warning for each thing that is wrong now. A short run is judged at its end."""
    if len(history) < _STEPS and not ended:
        return
    recent, first = history[-_STEPS:], history[:_STEPS]
    solved = _mean(recent, "solve_rate")
    if not any(each["mixed_groups"] for each in recent):
        never = not any(each["mixed_groups"] for each in history)
        remedy = "Train with SFT first, or choose tasks that the model solves some of the time."
        if solved == 1:
            remedy = "The model solved them all: use it as it is, or choose harder tasks."
        when = "Every" if never else f"In the last {len(recent)} steps, every"
        cause = f"{when} task's attempts all got the same reward, so GRPO had nothing to learn from."
        yield "no_signal", f"{cause} {remedy}"
    elif all(each.get("forks") == 0 for each in recent):
        yield (
            "no_forks",
            "A task's attempts got different rewards, but not for anything that they wrote differently after "
            "the same text, so nothing was learnt. Their prompts or tool results may hold a time or a random "
            "id. Set advantages to group.",
        )
    before, now = _mean(first, "entropy"), _mean(recent, "entropy")
    if now < _COLLAPSED * before and solved < _DONE:
        yield (
            "entropy",
            f"The model has stopped trying different things (its entropy fell from {before:.2g} to "
            f"{now:.2g}) while it solves only {solved:.0%}. Lower learning_rate, or raise temperature.",
        )
    # At first, a lost model runs out of turns however many it has.
    settled = len(history) >= 2 * _STEPS
    if (cut := _mean(recent, "truncated")) > 0.5 and (settled or ended):
        yield (
            "cut_short",
            f"{cut:.0%} of episodes were cut short before an answer, and count as failures. Raise max_turns, "
            "max_tokens or timeout; `tracegym traces list --status truncated` finds them.",
        )
    if (old := fmean(each.get("too_old", 0.0) for each in recent)) > _TOO_OLD:
        yield (
            "too_old",
            f"{old:.0%} of calls were more than one update old when their group ended, and were not learnt "
            "from. Slow tasks lose most by this. To wait for them, set overlap to off.",
        )
    # With overlap, the gap also holds the last update.
    if (gap := fmean(each.get("sampler_gap", 0.0) * ("too_old" not in each) for each in recent)) > _GAP:
        yield (
            "sampler_gap",
            f"vLLM and the trainer disagree on what the model would say (by {gap:.2g} in log-probability), "
            "so little is learnt. Check that the server has the same weights, and does not quantise them.",
        )
    rise = _mean(recent, "reward") - _mean(first, "reward")
    largest = max(abs(each["reward"]) for each in history)
    if settled and rise > _RISE * largest and solved <= _mean(first, "solve_rate") < _DONE:
        yield (
            "reward_without_solves",
            f"The reward rose by {rise:.2g}, but the model solves no more than before ({solved:.0%}). It may "
            "be earning a reward without doing the task: read some episodes, and lower that reward's weight.",
        )


def _mean(history: History, name: str) -> float:
    return fmean(each[name] for each in history)
