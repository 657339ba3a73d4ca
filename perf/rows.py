"""The rows by name."""

from collections.abc import Collection, Iterator

from perf import gateway, grpo_rows, large_rows, limits, loop_rows, sampler_host, sft_rows, shadow
from perf.bench import Bench
from perf.results import Row

_SFT = {"sft": sft_rows.sft, "sft_long_prompt": sft_rows.sft_long_prompt, "no_sharing": sft_rows.no_sharing}
_GRPO = ("rollout", "grpo_step")
_LIMITS = {
    "record_step": limits.record_step,
    "record_memory": limits.record_memory,
    "store_write": limits.store_write,
    "import": limits.import_time,
    "help": limits.help_time,
    "store_page": limits.store_page,
    "store_growth": limits.store_growth,
    "shadow_delay": shadow.delay,
    "shadow_memory": shadow.memory,
    "first_token": gateway.first_token,
    "sampler_host": sampler_host.row,
}
_LOOPS = {
    "rollout_server": grpo_rows.rollout_server,
    "long_episodes": loop_rows.long_episodes,
    "overlap": loop_rows.overlap,
    "busy_core": loop_rows.busy_core,
}
#: At full size these need a GPU of 80 GB, so they run only when they are named.
_LARGE = large_rows.ROWS
USUAL = (*_LIMITS, *_SFT, *_LOOPS, *_GRPO)
NAMES = (*USUAL, *_LARGE)


def measure(bench: Bench, names: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Each row as it finishes. The limits go first, while this process is still as small as a user's."""
    for name, row in (_LIMITS | _SFT | _LOOPS | _LARGE).items():
        if name in names:
            yield name, row(bench)
    if any(name in names for name in _GRPO):
        found = grpo_rows.rows(bench, update="grpo_step" in names)
        yield from ((name, row) for name, row in found.items() if name in names)
