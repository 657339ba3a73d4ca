"""Locks on open files, which the operating system drops when their process ends, however it ends.

The branch for Windows has not been tested.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

if sys.platform == "win32":
    import msvcrt

    def _lock_byte(descriptor: int, mode: int) -> None:
        # Windows forbids reading what is locked, so the byte lies beyond any content.
        os.lseek(descriptor, 1 << 40, os.SEEK_SET)
        msvcrt.locking(descriptor, mode, 1)

    def lock(descriptor: int) -> None:
        _lock_byte(descriptor, msvcrt.LK_LOCK)

    def unlock(descriptor: int) -> None:
        _lock_byte(descriptor, msvcrt.LK_UNLCK)

    def _try_lock(descriptor: int, *, shared: bool) -> None:
        _lock_byte(descriptor, msvcrt.LK_NBLCK)

else:
    import fcntl

    def lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)

    def unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def _try_lock(descriptor: int, *, shared: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def attempts(seconds: float) -> Iterator[None]:
    """Yields at once, and then after growing pauses until the time is up."""
    started = time.monotonic()
    yield
    while (waited := time.monotonic() - started) < seconds:
        time.sleep(min(0.001 + waited / 20, 0.05))
        yield


def lock_within(descriptor: int, seconds: float) -> bool:
    for _ in attempts(seconds):
        with suppress(BlockingIOError, PermissionError):
            _try_lock(descriptor, shared=False)
            return True
    return False


def is_locked(path: os.PathLike[str]) -> bool:
    """Whether anyone holds the file's lock, in this process or another. True if we may not look."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError) as error:
        return isinstance(error, PermissionError)
    try:
        _try_lock(descriptor, shared=True)  # two who ask at once must not take each other for the holder
        unlock(descriptor)
    except (BlockingIOError, PermissionError):
        return True
    finally:
        os.close(descriptor)
    return False
