"""Writes the study's section of the results. Every number in it comes from the runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

import torch

from perf.study.arms import Arm, Seed
from perf.study.sections import MINICTF, replace_sections
from perf.tables import change, rate, table
from tracegym.core.benchmark import draw_tasks
from tracegym.core.specs import open_benchmark
from tracegym.evaluation.caveats import Outcomes
from tracegym.evaluation.comparison import Comparison
from tracegym.evaluation.results import TaskResult

Results = list[TaskResult]

_STAGES = {"base": "Base model", "sft": "After SFT", "grpo": "After GRPO"}
_VARIANTS = {
    "sft": "SFT",
    "longer": "SFT on more traces, for GRPO's time as well",
    "every_tier": "SFT on traces of every tier",
    "grpo": "GRPO: the recipe",
    "binary": "GRPO with `binary` in place of the composite reward",
    "no_curriculum": "GRPO with no curriculum",
}
_RUNS = {"recipe": "The recipe", **_VARIANTS}


def write_page(page: Path, seeds: Sequence[Seed]) -> None:
    replace_sections(page, {MINICTF: _section(seeds)})


def _section(seeds: Sequence[Seed]) -> Iterator[str]:
    recipe, compared = seeds[0].recipe, [each for each in seeds if _VARIANTS.keys() <= each.arms.keys()]
    benchmark, grpo = open_benchmark(recipe.benchmark), recipe.grpo
    trained = {task.family for task, _ in zip(draw_tasks(benchmark, "train", 0), range(1000), strict=False)}
    tested = {each.family for each in seeds[0].arms["base"].evaluation.results}
    unseen = " and ".join(f"`{each}`" for each in sorted(tested - trained))

    def held_out(result: TaskResult) -> bool:
        return result.family not in trained

    groups = [*([each] for each in seeds), seeds]
    columns = [*(f"Seed {each.report.seed}" for each in seeds), "Together"]
    main = [[title, *(_rate(_results(each, name)) for each in groups)] for name, title in _STAGES.items()]
    main.append(["GRPO against SFT", *(_change(each, "sft", "grpo") for each in groups)])
    times = [each.report.seconds for each in seeds]
    main.append(["Minutes for the whole run", *(f"{each / 60:.0f}" for each in times), ""])
    tiers = sorted({each.difficulty for each in _results(seeds, "base")})
    parts: dict[str, Callable[[TaskResult], bool]] = {
        f"Tier {tier}": lambda each, tier=tier: each.difficulty == tier and not held_out(each)
        for tier in tiers
    }
    parts["Families held out of all training"] = held_out
    by_part = [
        [
            title,
            *(_rate(_results(seeds, name, keep)) for name in _STAGES),
            _change(seeds, "sft", "grpo", keep),
        ]
        for title, keep in parts.items()
    ]
    variants = [
        [
            title,
            _work([each.arms[name] for each in compared]),
            _rate(_results(compared, name)),
            _rate(_results(compared, name, held_out)),
            "" if name == "grpo" else _change(compared, "grpo", name),
        ]
        for name, title in _VARIANTS.items()
    ]
    which = f"seed{'s' * (len(compared) > 1)} {', '.join(str(each.report.seed) for each in compared)}"
    command = f"python -m perf.study --seeds {len(seeds)} --variant-seeds {len(compared)}"
    yield f"""[The recipe](../examples/minictf/recipe.yaml) trains `{recipe.model}` on [minictf's basic
    puzzles](built-in-benchmarks.md#minictf), through a {recipe.agent} agent. SFT learns
    {recipe.collect.tasks} of the scripted expert's traces, all from tier 1. GRPO then takes {grpo.steps}
    steps of {grpo.tasks_per_step} tasks with {grpo.rollouts} rollouts each, and keeps its last weights
    unless the first did better on {grpo.validation_tasks} validation tasks. Each seed has
    {recipe.eval.tasks} test tasks of its own. The seeds were fixed beforehand, and the learning rates were
    chosen on the validation split."""
    yield table(["", *columns], main)
    yield """The last column pools the seeds' tasks, so its interval leaves out how much one training run
    differs from the next. The other columns show that."""
    yield f"""The next table divides the pooled tasks by tier. Its last row holds {unseen}, which were never
    trained on, though their skills were. All of this shows that the model learnt to chain four skills, and
    not that it can solve other puzzles. Where a puzzle has decoys, a guess among them wins one time in
    three."""
    yield table(["", *_STAGES.values(), "GRPO against SFT"], by_part)
    yield "### What each part is worth"
    yield f"""These runs on {which} vary the recipe one part at a time. The three GRPO runs start from the
    same SFT weights and get the same number of rollouts. The minutes are those of the last stage, and are
    comparable only on the same machine."""
    yield table(["", "Training", "Solved", "Held-out families", "Against the recipe"], variants)
    yield _machines(seeds)
    yield f"The command was `{command}`, with torch {torch.__version__}."


def _results(seeds: Iterable[Seed], arm: str, keep: Callable[[TaskResult], bool] = bool) -> Results:
    results = (each for seed in seeds for each in seed.arms[arm].evaluation.results)
    return [each for each in results if each.outcome is not None and keep(each)]


def _rate(results: Results) -> str:
    return rate(sum(each.solved for each in results), len(results))


def _change(seeds: Sequence[Seed], before: str, after: str, keep: Callable[[TaskResult], bool] = bool) -> str:
    a, b = ([each.model_dump() for each in _results(seeds, arm, keep)] for arm in (before, after))
    return change(Comparison.of(Outcomes(results=a), Outcomes(results=b)))


def _work(arms: Sequence[Arm]) -> str:
    stage = arms[0].checkpoint.recipe[-1]
    traces = f"{stage.data['trajectories']:,} traces, " if stage.name == "sft" else ""
    return f"{traces}{fmean(each.seconds for each in arms) / 60:.1f} minutes"


def _machines(seeds: Sequence[Seed]) -> str:
    runs: dict[str, list[str]] = {}
    for seed in seeds:
        for name, used in seed.machines.items():
            for machine in used:
                runs.setdefault(machine, []).append(f"{_RUNS[name]} (seed {seed.report.seed})")
    return table(["Machine", "Runs"], ([machine, "; ".join(each)] for machine, each in runs.items()))
