"""The rows that compare tracegym with itself: `long_episodes`, `overlap` and `busy_core`."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from perf import workloads
from perf.bench import Bench
from perf.grpo_rows import checkpoint_of
from perf.jobs import GRPOJob, SFTJob, Work
from perf.results import Row, limited


def long_episodes(bench: Bench) -> Row:
    """The time for each new token in eight episodes of 64 turns, over that in episodes of 8."""
    play = partial(bench.ours, "perf.loops:play", bench.recipe.model)
    play(1, 1)
    short, long = (play(bench.scaled(turns, 2), sets) for turns, sets in ((8, 2), (64, 1)))
    ratio = long["seconds"] / long["new_tokens"] / (short["seconds"] / short["new_tokens"])
    return limited([ratio], 1.5, "times the time a token") | {"short": short, "long": long}


def overlap(bench: Bench) -> Row:
    """The same GRPO steps with tools that take 2 s, without overlap and with it. Each repeat has a seed.

    `ceiling` is the ratio if the cores never waited, and had the same work as without overlap.
    """
    sizes = {
        "steps": bench.scaled(8, 2),
        "tasks_per_step": 2,
        "rollouts": 2 * bench.scaled(3),
        "validation_tasks": 0,
    }
    model, found = str(checkpoint_of(bench)), {"off": list[Row](), "on": list[Row]()}
    for seed in range(bench.repeats):
        for way in sorted(found, reverse=bool(seed % 2)):
            settings = bench.settings(bench.recipe.grpo, **sizes, overlap=way, seed=seed)
            job = GRPOJob(model, [], settings, bench.recipe.limits, bench.recipe.agent)
            first = not any(found.values())
            found[way].append(
                bench.ours("perf.loops:learn", job, 2.0 * bench.scale, bench.scaled(70, 2), first)
            )
    off, on = ([run["seconds"] for run in runs] for runs in found.values())
    ratios = [without / overlapping for without, overlapping in zip(off, on, strict=True)]
    row = {"ratio": sum(off) / sum(on), "min": min(ratios), "max": max(ratios), "target": 1.5}
    return row | {"ceiling": sum(off) / sum(map(_busy_seconds, found["off"])), **found}


def _busy_seconds(run: Row) -> float:
    """Of a run without overlap. The sampler's pause after its last reply can reach into the update."""
    steps, rollouts = (sum(run["history"][key]) for key in ("seconds", "rollout_seconds"))
    return steps - max(rollouts - run["sampling_seconds"], 0)


def busy_core(bench: Bench) -> Row:
    """The slower of an evaluation and of training beside a process that never rests, over its time alone."""
    recipe, count = bench.recipe, bench.scaled(8, 2)
    tasks, settings = (
        workloads.demo_tasks(0, 2 * count),
        bench.settings(recipe.grpo, rollouts=2, temperature=0.01),
    )
    jobs = {
        "evaluation": (
            "run_grpo",
            GRPOJob(str(checkpoint_of(bench)), tasks, settings, recipe.limits, recipe.agent, False),
        ),
        "training": (
            "run_sft",
            SFTJob(recipe.model, workloads.demo_traces(recipe, 2 * count), bench.settings(recipe.sft)),
        ),
    }
    times = {}
    for name, (function, job) in jobs.items():
        seconds = []
        for beside in (nullcontext, nullcontext, _busy_process):  # the first warms up
            with beside():
                work: Work = bench.ours(f"perf.ours:{function}", job).whole
            seconds.append(work.seconds)
        times[name] = {"alone": seconds[1], "beside": seconds[2], "ratio": seconds[2] / seconds[1]}
    return limited([max(each["ratio"] for each in times.values())], 2, "times the time") | times


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-IS", "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()
