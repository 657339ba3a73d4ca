"""Takes only as many threads as there are cores that no other process is using."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_WINDOW_SECONDS = 1.0


class Cores:
    """Every operation waits for all of its threads, so one that has to share a core holds up the rest."""

    #: The number of threads moves the last bits of a result, so deterministic training turns this off.
    adapting = True

    def __init__(self, *, in_use: bool) -> None:
        self._in_use = in_use
        self._free: int | None = None
        self._since, self._before = time.monotonic(), _seconds_to_be_had()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Around a pass. It never has more threads than torch was given."""
        if self._in_use and (passed := time.monotonic() - self._since) >= _WINDOW_SECONDS:
            before, self._before, self._since = self._before, _seconds_to_be_had(), time.monotonic()
            self._free = max(round((self._before - before) / passed), 1)
        usual = torch.get_num_threads()
        if not self.adapting or self._free is None or self._free >= usual:
            yield
            return
        torch.set_num_threads(self._free)
        try:
            yield
        finally:
            torch.set_num_threads(usual)


def _seconds_to_be_had() -> float:
    """Those that this process has used, and those for which its cores have been idle."""
    process, cores = psutil.Process(), psutil.cpu_times(percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cores))
    ours = [cores[at] for at in allowed if at < len(cores)] or cores
    return time.process_time() + sum(each.idle + getattr(each, "iowait", 0) for each in ours)
