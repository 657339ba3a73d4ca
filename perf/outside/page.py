"""Writes this study's sections of the results, and its picture. Every number comes from the runs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import tracegym
from perf.outside import fallback, methods
from perf.outside.babyai import Seed
from perf.outside.cve import PUBLISHED, Cve, training_tasks
from perf.outside.picture import bars
from perf.study.arms import note_machine
from perf.study.sections import BABYAI, CVE, FALLBACK, METHODS, replace_sections
from perf.tables import change, rate, table
from tracegym.evaluation.outcome_sheets import read_outcome_sheet

PICTURE = "images/babyai.svg"
_TITLES = {
    methods.START: f"SFT on {methods.TRACES} traces: the start",
    "more-traces": "More SFT, on new traces",
    "dagger": "Corrections",
    "grpo": "GRPO",
    "grpo-composite": "GRPO with `composite` in place of `binary`",
    "grpo-curriculum": "GRPO with the adaptive curriculum",
}


def write_page(
    page: Path,
    sheets: Mapping[str, Path],
    seeds: Sequence[Seed],
    arms: Sequence[methods.Arm],
    cves: Sequence[Cve],
    fallbacks: Sequence[fallback.CveFallback],
) -> None:
    """A section that is given no run stays as the page has it."""
    sections = (
        (BABYAI, seeds, _babyai(sheets, seeds)),
        (METHODS, arms, _methods({arm.name: arm for arm in arms})),
        (CVE, cves, (text for cve in cves for text in _cve(cve))),
    )
    replace_sections(page, {heading: [*parts, _machines(runs)] for heading, runs, parts in sections if runs})
    pictures = {PICTURE: _picture(sheets, seeds)} if seeds else {}
    for each in fallbacks:
        replace_sections(page, {FALLBACK: each.section()})
        pictures[fallback.PICTURE] = each.picture()
    for name, picture in pictures.items():
        (page.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (page.parent / name).write_text(picture, encoding="utf-8")


def _machines(runs: Sequence[Seed | methods.Arm | Cve]) -> str:
    made: dict[str, list[str]] = {}
    for run in runs:
        for machine in note_machine(run.folder, running=False):
            made.setdefault(machine, []).append(f"`{run.name}`")
    return table(["Machine", "Runs"], ([machine, ", ".join(names)] for machine, names in made.items()))


def _babyai(sheets: Mapping[str, Path], seeds: Sequence[Seed]) -> Iterator[str]:
    names, first = [f"Seed {each.seed}" for each in seeds], seeds[0].evaluation
    checkpoint = tracegym.Checkpoint.read(seeds[0].folder / "checkpoint")
    yield f"""[The recipe](../examples/babyai/recipe.yaml) trains `{checkpoint.base_model}` to play
    [BabyAI](built-in-benchmarks.md#babyai). The test is the {first.tasks} episodes that five frontier
    models played for [BALROG's leaderboard](https://github.com/balrog-ai/experiments), with the level's own
    step limits."""
    rows = [["All tasks", *(rate(each.evaluation.solved, each.evaluation.tasks) for each in seeds)]]
    for kind in first.by_family:
        parts = (each.evaluation.by_family[kind] for each in seeds)
        rows.append([f"`{kind}`", *(f"{each.solved}/{each.tasks}" for each in parts)])
    rows.append(
        ["Test episodes whose layout and mission were trained on", *(str(s.checks["seen"]) for s in seeds)]
    )
    rows.append(
        ["Episodes played again in BALROG's environment", *(str(s.checks["replayed"]) for s in seeds)]
    )
    rows.append(["Thousands of token passes", *(f"{_passes(each) / 1000:,.0f}" for each in seeds)])
    minutes = (f"{each.minutes:.0f}" if each.seed == 0 else "Not timed" for each in seeds)
    rows.append(["Minutes of collecting and training, alone on the machine", *minutes])
    yield table(["", *names], rows)
    if len(seeds) == 1:
        yield "Only one seed has been trained, and the interval leaves out how much another might differ."
    yield "Each frontier model played different episodes, so ours is compared with it on those."
    rows = []
    for name, sheet in sheets.items():
        shares = read_outcome_sheet(sheet).shares
        hard = [share for task, share in shares.items() if task.startswith("putnext/")]
        tests = [tracegym.compare(sheet, each.evaluation) for each in seeds]
        theirs = [f"{sum(shares.values())}/{len(shares)}", f"{sum(hard)}/{len(hard)}"]
        rows.append([name, *theirs, *(f"{test.solved_b}: {change(test)}" for test in tests)])
    yield table(["Model", "It solved", "Of `putnext`", *(f"{each} solved" for each in names)], rows)
    yield """Ours is a specialist, and theirs were not trained for this game. They were told the actions in
    a prompt and saw only their last 16 turns, while ours has no prompt and sees the whole episode. The
    recipe's settings were chosen on validation seeds, but it is the second recipe to have taken this test."""
    yield """The test runs on tracegym's build of the level. Every episode that reached its end is then
    replayed in BALROG's own environment, where every observation and outcome must match. Any other episode
    counts as unsolved."""


def _passes(seed: Seed) -> float:
    checkpoint = seed.folder / "checkpoint"
    stages = range(len(tracegym.Checkpoint.read(checkpoint).recipe))
    return sum(methods.passes_of(checkpoint, each) for each in stages)


def _picture(sheets: Mapping[str, Path], seeds: Sequence[Seed]) -> str:
    tests = {name: [tracegym.compare(sheet, s.evaluation) for s in seeds] for name, sheet in sheets.items()}
    pooled = f" (mean of {len(seeds)} seeds)" * (len(seeds) > 1)
    return bars(
        {
            name: (each[0].solved_a / each[0].tasks, fmean(test.solved_b / test.tasks for test in each))
            for name, each in tests.items()
        },
        "BabyAI-Text episodes solved",
        ("The frontier model", f"Our 135M model on the same episodes{pooled}"),
    )


def _methods(arms: Mapping[str, methods.Arm]) -> Iterator[str]:
    start, grpo = arms[methods.START].evaluation, methods.GRPO
    yield f"""On one seed, each method goes on from SFT on {methods.TRACES} BabyAI traces. All have the same
    budget of token passes, and end with the round that uses it up. They leave out `goto` and `pickup`, which
    the start already solves. GRPO has {grpo["tasks_per_step"]} tasks of {grpo["rollouts"]} rollouts in a
    step, of up to {grpo["max_turns"]} turns. Each model plays {start.tasks} validation episodes, cut off at
    {methods.MAX_TURNS} turns, so these rates are lower than under the level's own limits."""
    rows = []
    for name, arm in arms.items():
        result = arm.evaluation
        turns = [each.turns for each in result.results if each.solved]
        against = [methods.START if name != methods.START else "", "grpo" if name.startswith("grpo-") else ""]
        rows.append(
            [
                _TITLES[name],
                f"{methods.passes_of(arm.checkpoint) / 1000:,.0f}",
                rate(result.solved, result.tasks),
                f"{fmean(turns):.1f}" if turns else "",
                *(change(tracegym.compare(arms[o].evaluation, result)) if o in arms else "" for o in against),
            ]
        )
    columns = [
        "Thousands of token passes",
        "Solved",
        "Steps for a solve",
        "Against the start",
        "Against GRPO",
    ]
    yield table(["", *columns], rows)
    signals = {name: arm.signal() for name, arm in arms.items() if name in methods.GRPO_ARMS}
    yield "The next table shows what the GRPO runs had to learn from."
    columns = ["Steps", "Rollouts", "Groups whose rewards differ", "Right actions in failed rollouts"]
    yield table(
        ["", *columns],
        (
            [_TITLES[name], str(each.steps), str(each.rollouts), f"{each.mixed:.0%}", f"{each.as_expert:.0%}"]
            for name, each in signals.items()
        ),
    )


def _cve(cve: Cve) -> Iterator[str]:
    ours, count = cve.result, training_tasks(cve.tasks)
    sheets = {f"{name}, as published": cve.tasks / f"{stem}.csv" for name, stem in PUBLISHED.items()}
    sheets[f"TF-IDF and a linear SVM, on the same {count:,} CVEs"] = cve.tasks / "linear.csv"
    sheets[f"The same on {training_tasks(cve.whole):,} CVEs, read whole"] = cve.whole / "linear.csv"
    tests = {name: tracegym.compare(sheet, ours) for name, sheet in sheets.items()}
    own = next(iter(tests.values()))
    yield f"""[The example](../examples/cve_to_cwe/README.md) trains the same model to name the weakness
    behind a CVE, and tests it on CTI-Bench's {own.tasks:,} CVEs. The whole recipe took {cve.minutes:.0f}
    minutes."""
    rows = [[name, rate(test.solved_a, test.tasks), change(test)] for name, test in tests.items()]
    rows.insert(0, [f"Ours, after SFT on {count:,} CVEs", rate(own.solved_b, own.tasks), ""])
    yield table(["", "Right", "Ours against it"], rows)
    yield """The published models were not trained for the task, and read each description whole, while ours
    reads it shortened. Our training data includes CVEs that were published after the test's, but neither
    the test's own CVEs nor their near-copies.
    The last two rows are a simple text classifier, as a baseline."""
