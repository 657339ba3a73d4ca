"""Keeps the calls to a hosted model within its rate limit."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from weakref import WeakValueDictionary

from tracegym.core.errors import InfraError

#: Seconds. Where the server names no wait, the first is 1, and each further one twice as long.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
#: A longer Retry-After is not waited for: calls fail until it has passed.
_LONGEST_WAIT = 300.0
#: A shorter one is always waited for.
_SHORT_WAIT = 5.0
_THROTTLES: "WeakValueDictionary[str, Throttle]" = WeakValueDictionary()


class RateLimited(InfraError):
    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class Throttle:
    """A refusal pauses every caller, and halves the calls at once. Each round of answers adds one again.

    For use on one event loop.
    """

    def __init__(self) -> None:
        self._queue, self._left = asyncio.Lock(), asyncio.Event()
        self._flying, self._width = 0, math.inf
        self._pause, self._until, self._cause = _FIRST_PAUSE, 0.0, ""
        #: When the last pause began, and when the refusals since the last answer did.
        self._slowed = -math.inf
        self._since: float | None = None

    def stuck(self, patience: float) -> bool:
        """Whether nothing has been let through for that many seconds, or will be for a long time."""
        now = time.monotonic()
        return self._until - now > _LONGEST_WAIT or (
            self._since is not None and now - self._since >= patience
        )

    @asynccontextmanager
    async def turn(self, patience: float) -> AsyncIterator[None]:
        """Wait until a call may be made, and learn from how it ends."""
        async with self._queue:
            while (wait := self._until - time.monotonic()) > 0 or self._flying + 1 > self._width:
                if wait <= 0:
                    self._left.clear()
                    await self._left.wait()
                elif wait > _SHORT_WAIT and self.stuck(patience):
                    raise RateLimited(f"{self._cause} It asks for a wait of {wait:.0f} s more.")
                else:
                    await asyncio.sleep(wait)
            self._flying += 1
        began = time.monotonic()
        try:
            yield
        except RateLimited as error:
            self._refused(error, began, patience)
            raise
        else:
            self._since, self._pause = None, _FIRST_PAUSE
            self._width += 1 / self._width
        finally:
            self._flying -= 1
            self._left.set()

    def _refused(self, error: RateLimited, began: float, patience: float) -> None:
        now, wait = time.monotonic(), error.wait
        self._since, self._cause = self._since or now, str(error)
        if began >= self._slowed:  # calls that were already on their way tell nothing new
            self._slowed, self._width = now, max(1.0, min(self._width, self._flying) / 2)
            if not wait and not self.stuck(patience):
                wait, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        self._until = max(self._until, now + (wait or 0))


def throttle_for(model: str) -> Throttle:
    """A teacher, a judge and a kept role on the same model share one."""
    return _THROTTLES.setdefault(model, Throttle())


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that `Retry-After` (a number or a date) or `Retry-After-Ms` asks for."""
    given = {name.lower(): value for name, value in headers.items()}
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(given[name]) * unit):
                return max(0.0, seconds)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(given["retry-after"]).timestamp() - time.time())
    return None
