"""What a launcher of several processes, such as `accelerate launch`, has told this one."""

import os


def launched() -> int:
    """How many processes a launcher has started; 0 without one, or with a single process."""
    size = os.environ.get("WORLD_SIZE", "") if "LOCAL_RANK" in os.environ else ""
    return int(size) if size.isdecimal() and int(size) > 1 else 0


def is_follower() -> bool:
    """Whether this process should leave printing to another."""
    return bool(launched()) and os.environ.get("RANK") != "0"
