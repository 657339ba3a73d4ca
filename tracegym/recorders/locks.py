"""Locks on open files, which the operating system drops when their process ends, however it ends."""

import os
import sys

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

    def _try_lock(descriptor: int) -> None:
        _lock_byte(descriptor, msvcrt.LK_NBLCK)

else:
    import fcntl

    def lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)

    def unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def _try_lock(descriptor: int) -> None:
        # Shared, so that two who ask at once do not mistake each other for the holder.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_locked(path: os.PathLike[str]) -> bool:
    """Whether anyone holds the file's lock, in this process or another. True if we may not look."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError) as error:
        return isinstance(error, PermissionError)
    try:
        _try_lock(descriptor)
        unlock(descriptor)
    except (BlockingIOError, PermissionError):
        return True
    finally:
        os.close(descriptor)
    return False
