"""Keeps recorders usable on both sides of a fork."""

import os
import threading
import weakref


class ForkSafe:
    """Has a `lock` that is never inherited in a locked state, and is told of each fork while it is held."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _forks.watch(self)

    def before_fork(self) -> None:
        """Put down whatever a child must not inherit."""

    def in_child(self) -> None:
        """Forget whatever belongs to the parent."""


class _Forks:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watched: weakref.WeakSet[ForkSafe] = weakref.WeakSet()
        self._held: list[ForkSafe] = []
        self._hooked = not hasattr(os, "register_at_fork")

    def watch(self, subject: ForkSafe) -> None:
        with self._lock:
            if not self._hooked:
                os.register_at_fork(before=self._hold, after_in_parent=self._free, after_in_child=self._child)
                self._hooked = True
            self._watched.add(subject)

    def _hold(self) -> None:
        self._lock.acquire()
        for subject in list(self._watched):
            subject.lock.acquire()
            self._held.append(subject)
            subject.before_fork()

    def _free(self) -> None:
        while self._held:
            self._held.pop().lock.release()
        self._lock.release()

    def _child(self) -> None:
        for subject in self._held:
            subject.in_child()
        self._free()


_forks = _Forks()
