"""The splits of a benchmark whose tasks are an environment's seeds."""

from collections.abc import Iterator

from tracegym.core.hashing import derive_seed

#: All fit in a signed 32-bit number, since some environments take no larger seed.
RANGES = {
    "train": range(1 << 30),
    "validation": range(1 << 30, 3 << 29),
    "test": range(3 << 29, 1 << 31),
}


def seeds_of(split: str, seed: int) -> Iterator[int]:
    """The split's whole range, from a place that the run's seed chooses."""
    seeds = RANGES[split]
    start = derive_seed("seeds", seed) % len(seeds)
    yield from seeds[start:]
    yield from seeds[:start]
