"""The rows `sft`, `sft_long_prompt` and `no_sharing`."""

import random
from collections.abc import Sequence
from functools import partial

from perf import workloads
from perf.bench import Bench, chat_format
from perf.jobs import Outcome, SFTJob
from perf.results import Row, agreement, compared, fastest, with_ceiling
from perf.sides import alternate
from tracegym import TracegymError, Trajectory
from tracegym.core.chat import ChatFormat

BATCHINGS = ("padding", "length_grouping", "accumulation", "padding_free", "packing")

Traces = Sequence[Trajectory]


def sft(bench: Bench) -> Row:
    """One epoch for each side, in slices."""
    traces = workloads.demo_traces(bench.recipe, _whole_batches(bench, bench.recipe.traces))
    return _row(bench, 2.5, _slices(bench, traces))


def no_sharing(bench: Bench) -> Row:
    return _row(
        bench, 0.95, _slices(bench, workloads.unrelated_traces(_whole_batches(bench, 32 * bench.repeats)))
    )


def sft_long_prompt(bench: Bench) -> Row:
    """Eight traces in one update."""
    chat = chat_format(bench.recipe.model)
    traces = workloads.behind_long_prompt(
        workloads.demo_traces(bench.recipe, 8 * bench.repeats),
        bench.scaled(2000),
        lambda messages, tools: len(chat.prompt(messages, tools)),
    )
    # On CPU, a pass over eight rows this long would hold over 25 GB. At nearly equal lengths, grouping and
    # packing make the same passes as padding and padding-free.
    return _row(
        bench,
        6,
        [traces[at : at + 8] for at in range(0, len(traces), 8)],
        batch=8,
        together=2 if bench.machine.device == "cpu" else 8,
        batchings=("padding", "accumulation", "padding_free"),
        tries=1 if bench.machine.device == "cpu" else 2,
    )


def _whole_batches(bench: Bench, full: int) -> int:
    batch = bench.recipe.sft.batch_size
    return batch * bench.scaled(full // batch, least=2 * bench.repeats)


def _slices(bench: Bench, traces: Traces) -> list[Traces]:
    """Batches of like length, dealt out in turn: so a slice can be grouped as well as a whole epoch."""
    batch, count = bench.recipe.sft.batch_size, 2 * bench.repeats
    ordered = sorted(traces, key=partial(_length, chat_format(bench.recipe.model)))
    return [[each for at, each in enumerate(ordered) if at // batch % count == part] for part in range(count)]


def _length(chat: ChatFormat, trace: Trajectory) -> int:
    last = trace.steps[-1]
    return sum(map(len, chat.example(last.messages, last.tools, last.output)))


def _row(
    bench: Bench,
    target: float,
    slices: Sequence[Traces],
    *,
    batch: int = 0,
    together: int = 0,
    batchings: Sequence[str] = BATCHINGS,
    tries: int = 2,
) -> Row:
    batch = batch or bench.recipe.sft.batch_size
    together = together or batch
    names = [bench.batching] if bench.batching else batchings
    traces = [trace for each in slices for trace in each]
    random.Random(0).shuffle(traces)
    trials = _trials(bench, traces, names, together, tries)
    chosen = _choose(trials)
    check = trials[chosen]["check"]
    if check["precision"] != "fp32":
        check = _exact_check(bench, traces[:together], chosen)
    settings = bench.settings(bench.recipe.sft, epochs=1, batch_size=batch)
    jobs = [SFTJob(bench.recipe.model, each, settings) for each in slices]
    pairs = alternate(
        jobs,
        partial(bench.ours, "perf.ours:run_sft"),
        lambda job: bench.peer("perf.peer.sft:run_sft", job, bench.machine, chosen, together),
    )
    row = compared(bench, target, [(ours.whole, peer.whole) for ours, peer in pairs])
    row = with_ceiling(bench, row, "perf.ours:run_sft", jobs[0])
    return row | {"traces": len(traces), "check": check, "peer_options": trials}


def _exact_check(bench: Bench, batch: Traces, batching: str) -> Row:
    """In fp32, since bf16's rounding could hide a small fault."""
    settings = bench.settings(bench.recipe.sft, epochs=1, batch_size=len(batch), precision="fp32")
    job = SFTJob(bench.recipe.model, batch, settings, fixed_weights=True)
    peer = bench.peer("perf.peer.sft:run_sft", job, bench.machine, batching, len(batch))
    check = agreement("fp32", bench.ours("perf.ours:run_sft", job), peer)
    if not check["same"]:
        raise TracegymError(f"The two sides' SFT losses differ with {batching}: {check}")
    return check


def _trials(bench: Bench, traces: Traces, names: Sequence[str], together: int, tries: int) -> dict[str, Row]:
    """Each way of batching on one fixed batch: its loss beside tracegym's, and its speed. It warms up."""
    length = partial(_length, chat_format(bench.recipe.model))
    settings = bench.settings(bench.recipe.sft, epochs=tries, batch_size=together)
    # Grouping gains nothing within one batch, so it is tried on a batch such as it makes of a whole epoch.
    alike = sorted(traces, key=length)[(len(traces) - together) // 2 :]
    ours, trials = dict[bool, Outcome](), {}
    for name in names:
        grouped = name == "length_grouping"
        job = SFTJob(bench.recipe.model, (alike if grouped else traces)[:together], settings, True)
        if grouped not in ours:
            ours[grouped] = bench.ours("perf.ours:run_sft", job)
        peer = bench.peer("perf.peer.sft:run_sft", job, bench.machine, name, together)
        trials[name] = {
            "tokens_per_second": sum(map(length, job.traces)) / min(peer.update_seconds),
            "check": agreement(settings.precision, ours[grouped], peer),
        }
    return trials


def _choose(trials: dict[str, Row]) -> str:
    """The fastest that is correct. Each trial gets its verdict."""
    wrong = [name for name, each in trials.items() if not each["check"]["same"]]
    # The others may be wrong by themselves, by letting traces see each other. These cannot.
    for name in wrong:
        if len(wrong) == len(trials) or name in ("padding", "accumulation"):
            raise TracegymError(f"The two sides' SFT losses differ with {name}: {trials[name]['check']}")
    return fastest(trials, "{:,.0f} tokens a second", wrong)
