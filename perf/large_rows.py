"""The rows for a large GPU: updates and rollouts at the dimensions of Qwen3-8B and Qwen3.5-27B."""

import random
import string
from collections.abc import Callable, Sequence
from functools import partial

from perf.bench import Bench
from perf.jobs import Group, LargeJob, Outcome
from perf.results import Row, agreement, compared
from tracegym import TracegymError
from tracegym.core.settings import GRPOSettings

_ROLLOUTS, _PROMPT, _REPLY = 8, 8000, 1000
#: The peer computes every nth layer again, from none to all.
_RECOMPUTED = {"no": 0, "half of the": 2, "all": 1}


def _job(bench: Bench, model: str, layers: int | None, **work: Sequence[object]) -> LargeJob:
    config = bench.ours("perf.published:text_config", model, layers, bench.scale)
    return LargeJob(config, bench.settings(GRPOSettings(rollouts=_ROLLOUTS, tasks_per_step=1)), **work)


def _group(bench: Bench, seed: int) -> Group:
    """Each update has other lengths, as in a real run, so a kernel that is built for a shape pays for it."""
    source = random.Random(seed)

    def tokens(count: int, spread: float) -> list[int]:
        return source.choices(
            range(256), k=round(bench.scaled(count, 16) * source.uniform(1 - spread, 1 + spread))
        )

    return Group(tokens(_PROMPT, 0.02), [tokens(_REPLY, 0.1) for _ in range(_ROLLOUTS)])


def update(bench: Bench, model: str, layers: int | None) -> Row:
    job = _job(bench, model, layers, groups=[_group(bench, seed) for seed in range(bench.repeats + 1)])
    ours: list[Outcome] = bench.ours("perf.large:update", job)
    peer, options = _fastest_peer(bench, job)
    check = agreement(job.settings.precision, ours[0], peer[0])
    row = compared(
        bench, 3, [(one.whole, other.whole) for one, other in zip(ours[1:], peer[1:], strict=True)]
    )
    row |= {"check": check, "peer_options": options}
    if peak := max(each.peak for each in ours):
        planned = bench.ours("perf.large:planned_peak", job)
        row["memory"] = {"planned": planned, "measured": peak, "error": planned / peak - 1}
    if not check["same"]:
        raise TracegymError(f"The two sides' losses differ: {row}")
    return row


def _fastest_peer(bench: Bench, job: LargeJob) -> tuple[list[Outcome], Row]:
    """The least recomputation that fits, with more rollouts at a time for as long as that is faster."""
    seconds, outcomes, options = dict[str, float](), dict[str, list[Outcome]](), Row()
    for share, every in _RECOMPUTED.items():
        for together in (1, 2, 4, 8):
            name = f"{together} at a time and {share} layers recomputed"
            if not (found := bench.peer("perf.peer.large:update", job, bench.machine, together, every)):
                options[name] = {"verdict": "out of memory"}
                break
            outcomes[name], seconds[name] = found, sum(each.whole.seconds for each in found[1:])
            options[name] = {"verdict": f"slower, {seconds[name]:.1f} s"}
            if seconds[name] > min(seconds.values()):
                break
        if seconds:
            best = min(seconds, key=seconds.__getitem__)
            return outcomes[best], options | {best: {"verdict": f"chosen, {seconds[best]:.1f} s"}}
    raise TracegymError("The peer's update does not fit this GPU. Lower --scale.")


def rollout(bench: Bench, model: str, layers: int | None, prompt: int) -> Row:
    """Eight tasks of eight rollouts, beside transformers' `generate`, which is TRL's way without vLLM."""
    source, rounds = random.Random(0), []
    for length in [2, *[bench.scaled(256, 2)] * bench.repeats]:
        tasks = ["".join(source.choices(string.ascii_lowercase, k=bench.scaled(prompt, 8))) for _ in range(8)]
        rounds.append(([task for task in tasks for _ in range(_ROLLOUTS)], length))
    job = _job(bench, model, layers, rounds=rounds)
    ours, peer = (
        bench.ours("perf.large:sample", job),
        bench.peer("perf.peer.large:sample", job, bench.machine),
    )
    pairs = list(zip(ours[1:], peer[1:], strict=True))
    work, rollouts = [(a.whole, b.whole) for a, b in pairs], [(a.rollouts, b.rollouts) for a, b in pairs]
    return compared(bench, 1, work, rollouts, per_sampled_token=True) | {"peer_options": {}}


_DENSE, _HYBRID = {"model": "Qwen/Qwen3-8B", "layers": None}, {"model": "Qwen/Qwen3.5-27B", "layers": 8}
ROWS: dict[str, Callable[[Bench], Row]] = {
    "large_update": partial(update, **_DENSE),
    "hybrid_update": partial(update, **_HYBRID),
    "large_rollout": partial(rollout, **_DENSE, prompt=2000),
    "hybrid_rollout": partial(rollout, **_HYBRID, prompt=1000),
}
