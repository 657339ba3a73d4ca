"""The report's sentences, for a reader who knows security and not machine learning."""

from tracegym.evaluation.comparison import Comparison
from tracegym.pipeline.recipe.report import StageResult

_STAGES = {
    "base": ("Before training", "The model as it was given."),
    "sft": ("After SFT", "It has imitated worked examples."),
    "dagger": ("After corrections", "It has tried tasks, and learnt what a teacher would have done."),
    "grpo": ("After GRPO", "It has practised, and kept what earned a reward."),
    "evolve": ("With an evolved prompt", "The same weights, with instructions found by search."),
}
_LEVEL = 0.05


def title(stage: str) -> str:
    return _STAGES[stage][0]


def meaning(stage: str) -> str:
    return _STAGES[stage][1]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}".replace("-", "\N{MINUS SIGN}")


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.2g}"


def verdict(change: Comparison) -> str:
    if change.p_value >= _LEVEL:
        return "could be luck" if change.gained or change.lost else "no change"
    return "better" if change.difference > 0 else "worse"


def headline(first: StageResult, last: StageResult) -> str:
    before, after = percent(first.rate), percent(last.rate)
    tasks = f"{last.tasks:,} {last.settings.get('split', 'test')} task{'s' * (last.tasks != 1)}"
    if before == after:
        return f"The model solves {after} of {tasks}, as it did before training."
    way = "up" if (last.rate or 0) > (first.rate or 0) else "down"
    return f"The trained model solves {after} of {tasks}, {way} from {before}."


def certainty(last: StageResult, change: Comparison) -> str:
    low, high = map(percent, last.ci95)
    rate = f"On more tasks of the same kind, expect between {low} and {high}."
    said = {
        "better": "The gain is too large to put down to luck",
        "worse": "The loss is too large to put down to luck",
        "could be luck": "With this many tasks, the difference could be luck",
        "no change": "No task changed its result",
    }[verdict(change)]
    return f"{rate} {said} ({p_value(change.p_value)})."
