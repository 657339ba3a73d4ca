"""From both sides' outcomes to a row of results."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from perf.bench import Bench
from perf.jobs import GRPOJob, Outcome, Rollout, SFTJob, Work

Row = dict[str, Any]


def agreement(precision: str, ours: Outcome, peer: Outcome) -> Row:
    """Whether both sides got the same loss and gradient norm from one batch."""
    tolerance = 1e-3 if precision == "fp32" else 5e-2
    pairs = {"loss": (ours.loss, peer.loss), "grad_norm": (ours.grad_norm, peer.grad_norm)}
    same = all(one and other and math.isclose(one, other, rel_tol=tolerance) for one, other in pairs.values())
    values = {name: {"tracegym": one, "peer": other} for name, (one, other) in pairs.items()}
    return {"same": same, "precision": precision, **values}


def fastest(trials: dict[str, Row], speed: str, wrong: Collection[str] = ()) -> str:
    """The peer's fastest option that is not `wrong`. Each trial gets its verdict, with `speed` filled in."""
    right = (name for name in trials if name not in wrong)
    chosen = max(right, key=lambda name: trials[name]["tokens_per_second"])
    for name, trial in trials.items():
        why = "chosen" if name == chosen else "a different loss" if name in wrong else "slower"
        trial["verdict"] = f"{why}, {speed.format(trial['tokens_per_second'])}"
    return chosen


def compared(
    bench: Bench,
    target: float,
    work: Sequence[tuple[Work, Work]],
    rollouts: Sequence[tuple[Sequence[Rollout], Sequence[Rollout]]] = (),
    *,
    per_sampled_token: bool = False,
) -> Row:
    """The ratio is the peer's time over tracegym's in all repeats together. min and max are of one."""
    units = [(_sampled(ours), _sampled(peer)) if per_sampled_token else (1, 1) for ours, peer in rollouts]
    units = units or [(1, 1)] * len(work)

    def ratio(repeats: Sequence[int]) -> float:
        ours, peer = (
            sum(work[at][side].seconds for at in repeats) / sum(units[at][side] for at in repeats)
            for side in (0, 1)
        )
        return peer / ours

    ratios, rates = [ratio([at]) for at in range(len(work))], bench.matmul_rates()
    seconds = sum(ours.seconds for ours, _ in work)
    reached = sum(ours.flops for ours, _ in work) / seconds
    attending = sum(ours.attention_flops for ours, _ in work) / seconds
    ours, peer = (
        _side([pair[side] for pair in work], [each for pair in rollouts for each in pair[side]])
        for side in (0, 1)
    )
    return {
        "ratio": ratio(range(len(work))),
        "min": min(ratios),
        "max": max(ratios),
        "target": target,
        "repeats": len(work),
        "scale": bench.scale,
        "tracegym": ours,
        "peer": peer,
        "matmul_share": reached / max(rates.values()),
        "share_with_attention": (reached + attending) / max(rates.values()) if attending else None,
        "machine": bench.machine.describe() | {"gflops": {name: each / 1e9 for name, each in rates.items()}},
    }


def with_ceiling(bench: Bench, row: Row, function: str, job: SFTJob | GRPOJob) -> Row:
    """On CPU, runs one of the row's jobs again under torch's profiler.

    `ceiling` is what the ratio would be if nothing but torch's products and attention took any time.
    """
    if bench.machine.device != "cpu":
        return row
    work: Work = bench.ours(function, replace(job, profiled=True)).whole
    share = work.kernel_seconds / work.seconds
    return row | {"kernel_share": share, "ceiling": row["ratio"] / share}


def limited(samples: Sequence[float], limit: float, unit: str) -> Row:
    """The median. The ratio is the limit over it, so here too a row is met from its target up."""
    value = statistics.median(samples)
    spread = {"min": min(samples), "max": max(samples), "repeats": len(samples)}
    return {"ratio": limit / value, "target": 1, "value": value, "limit": limit, "unit": unit} | spread


def _sampled(rollouts: Sequence[Rollout]) -> int:
    return sum(len(each.sampled) for each in rollouts)


def _side(work: Sequence[Work], rollouts: Sequence[Rollout]) -> Row:
    row: Row = {"seconds": sum(each.seconds for each in work), "tokens": sum(each.tokens for each in work)}
    if not rollouts:
        return row
    solved, failed = ({each.task for each in rollouts if each.solved == kind} for kind in (True, False))
    return row | {
        "rollouts": len(rollouts),
        "sampled_tokens": _sampled(rollouts),
        "solve_rate": sum(each.solved for each in rollouts) / len(rollouts),
        "mixed_groups": len(solved & failed) / len(solved | failed),
        # Those that repeat an earlier rollout of their task, token for token.
        "identical": 1 - len(set(rollouts)) / len(rollouts),
    }


def text(name: str, row: Row) -> str:
    verdict = "met" if row["ratio"] >= row["target"] else "MISSED"
    spread = f"{row['min']:.3g} to {row['max']:.3g}"
    if "limit" in row:
        return f"{name}: {row['value']:.3g} {row['unit']} ({spread}), limit {row['limit']:g}: {verdict}"
    lines = [f"{name}: {row['ratio']:.2f}x ({spread}), target {row['target']:g}x: {verdict}"]
    if "ceiling" in row:
        lines[0] += f", with a ceiling of {row['ceiling']:.2f}x"
    if "peer" not in row:
        return lines[0]
    for side in ("tracegym", "peer"):
        each = row[side]
        line = f"  {side:<9}{each['seconds']:7.1f} s {each['tokens']:>9,} tokens computed"
        if "rollouts" in each:
            line += f", {each['sampled_tokens']:,} sampled; of {each['rollouts']} rollouts, "
            line += f"{each['solve_rate']:.0%} solved and {each['identical']:.0%} identical"
            line += f"; {each['mixed_groups']:.0%} of groups mixed"
        lines.append(line)
    best = max(row["machine"]["gflops"].values())
    lines.append(f"  tracegym reached {row['matmul_share']:.0%} of {best:,.0f} GFLOPS")
    if share := row["share_with_attention"]:
        lines[-1] += f", or {share:.0%} with attention"
    if memory := row.get("memory"):
        lines.append(
            f"  its peak was {memory['measured'] / 1e9:.1f} GB, and plan is off by {memory['error']:+.1%}"
        )
    lines += [f"  peer with {option}: {trial['verdict']}" for option, trial in row["peer_options"].items()]
    return "\n".join(lines)
