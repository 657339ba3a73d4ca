"""Counts what model calls cost, and stops them at a cap."""

import asyncio
import json
import math
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from tracegym.core.errors import InfraError, InputError, warn
from tracegym.core.protocols import BasicModel, ModelWrapper, as_model
from tracegym.core.system.progress import note
from tracegym.core.trajectory import Request, Step, Usage
from tracegym.core.wire import write_message, write_request

#: The dollars that a call costs, or None if that is not known. `Model.cost` is one.
Price = Callable[[Usage], float | None]
CAP_REACHED = "The spending cap was reached."
_SECONDS_BETWEEN_LOOKS = 0.02
#: Tokens that a request's bytes do not bound: a provider's own words on using tools, and a linked image.
_FOR_TOOLS, _FOR_ATTACHMENT = 500, 50_000
#: Under a cap, the limit of a reply that has no other.
_LONGEST_REPLY = 4096


class Budget:
    """A call starts only if the money left covers the most that it and those on their way can cost."""

    def __init__(self, cap: float | None, spent: float | None, on_charge: Callable[[float], None]) -> None:
        self.cap = cap
        #: None until a call has had a price.
        self.spent = spent
        self._on_charge, self._lock = on_charge, threading.Lock()
        self._dearest: float | None = None
        self._running, self._queue = 0, asyncio.Lock()
        self._reserved: list[float] = []
        self._refused = False

    @property
    def reached(self) -> bool:
        """Whether the money is gone, or too little was left for a call."""
        return self._refused or self._left <= 0

    @property
    def _left(self) -> float:
        return math.inf if self.cap is None else round(self.cap - (self.spent or 0), 10)

    def reserve(self, dollars: float) -> bool:
        """False if the call must wait for others to end. Raises InfraError if it can never be paid for."""
        with self._lock:
            if round(dollars, 10) > (left := self._left):
                if not self.reached:
                    note(f"The next call could cost ${dollars:,.4f}, and ${left:,.4f} is left under the cap.")
                self.spent, self._refused = self.spent or 0, True
                raise InfraError(CAP_REACHED)
            # The first call goes alone, to show whether the server counts more than it was sent.
            if self._reserved and (self._dearest is None or sum(self._reserved) + dollars > left):
                return False
            self._reserved.append(dollars)
            return True

    def release(self, dollars: float) -> None:
        with self._lock:
            self._reserved.remove(dollars)

    def charge(self, dollars: float) -> None:
        with self._lock:
            self.spent, self._dearest = (self.spent or 0) + dollars, max(self._dearest or 0, dollars)
            self._on_charge(dollars)

    @asynccontextmanager
    async def episode(self, most_calls: int) -> AsyncIterator[None]:
        """Wait until the money left would see this episode and the running ones through, or none is running.

        Otherwise the cap would cut all of them short at once, and their cost would buy nothing.
        """
        async with self._queue:
            while self._running and not self.reached and not self._affords(most_calls * (self._running + 1)):
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)  # charges come from any thread
            self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def episodes_at_once(self, most: int, most_calls: int) -> int:
        """How many the money left would see through, up to `most` and at least one."""
        return next((count for count in range(most, 1, -1) if self._affords(count * most_calls)), 1)

    def _affords(self, calls: int) -> bool:
        if self.cap is None:
            return True
        return self._dearest is not None and calls * self._dearest <= self._left


class Metered(ModelWrapper):
    """A model whose calls are charged to a budget."""

    def __init__(self, model: BasicModel, price: Price, budget: Budget) -> None:
        super().__init__(model)
        self._price, self._budget = price, budget
        #: The most by which a call has passed its worst case, as where a proxy adds a prompt of its own.
        self._excess = 0.0

    async def complete(self, request: Request) -> Step:
        if self._budget.cap is None:
            step = await self.inner.complete(request)
            self._budget.charge(self._cost(request, step))
            return step
        if longest := request.sampling.max_tokens or self.longest_reply:
            return await self._reserving(request, self._worst_case(request, longest))
        limited = request.sampling.model_copy(update={"max_tokens": _LONGEST_REPLY})
        step = await self.complete(request.model_copy(update={"sampling": limited}))
        if step.finish_reason == "length":
            raise InfraError(
                f"Under a spending cap, a reply of {self.name} that has no limit gets {_LONGEST_REPLY:,} "
                "tokens, and this one needed more. Set max_tokens in the agent's request."
            )
        return step

    async def _reserving(self, request: Request, worst: float) -> Step:
        while not self._budget.reserve(held := worst + self._excess):
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        try:
            step = await self.inner.complete(request)
        except asyncio.CancelledError:
            self._budget.charge(held)  # a provider bills a call that nobody waited for
            raise
        else:
            cost = self._cost(request, step)
            self._excess = max(self._excess, cost - worst)
            self._budget.charge(cost)
            return step
        finally:
            self._budget.release(held)

    def _worst_case(self, request: Request, longest: int) -> float:
        """Each byte is a token and is written to the cache, and the reply is as long as it may be."""
        text = json.dumps(write_request(request), ensure_ascii=False)
        attachments = sum(len(message.attachments) for message in request.messages)
        prompt = len(text.encode(errors="replace"))
        prompt += _FOR_TOOLS * bool(request.tools) + _FOR_ATTACHMENT * attachments
        plain = Usage(prompt_tokens=prompt, completion_tokens=longest)
        for_an_hour = prompt if '"cache_control"' in text else 0
        cached = with_cached(plain, Cached(written=prompt, written_for_an_hour=for_an_hour))
        return max(self._price(usage) or 0.0 for usage in (plain, cached))

    def _cost(self, request: Request, step: Step) -> float:
        usage = step.usage
        if usage is None or not usage.prompt_tokens:
            warn(f"{self.name} did not count its tokens, so the cost takes one for every 3 bytes.")
            asked, said = (
                len(json.dumps(each)) for each in (write_request(request), write_message(step.output))
            )
            usage = Usage(prompt_tokens=asked // 3, completion_tokens=said // 3)
        return self._price(usage) or 0.0


def price_of(model: BasicModel, per_million: tuple[float, float] | None = None) -> Price | None:
    """By the given prices of input and output tokens, or else the model's own."""
    if per_million is not None:
        given, made = per_million
        return lambda usage: (_as_plain_input(usage) * given + usage.completion_tokens * made) / 1e6
    cost = as_model(model).cost  # a plugin may use that name for a number of its own
    return cost if callable(cost) and cost(Usage(prompt_tokens=1, completion_tokens=1)) is not None else None


def no_price(name: str, kept: bool = False) -> InputError:
    remedy = (
        "Beside --model, use only models that litellm has a price for"
        if kept
        else "Give --input-price and --output-price, in dollars for a million tokens"
    )
    return InputError(f"--max-cost needs the price of {name}, which is not known. {remedy}.")


def _as_plain_input(usage: Usage) -> float:
    """A write costs 1.25 times an input token, and 2 times for an hour. A read's discount is not known."""
    cached = cached_in(usage)
    return usage.prompt_tokens + 0.25 * cached.written + 0.75 * cached.written_for_an_hour


class Cached(NamedTuple):
    """How many of a prompt's tokens have a cache's price."""

    read: int = 0
    written: int = 0
    #: Of those written, the ones that are kept for an hour, which costs more.
    written_for_an_hour: int = 0


class _CachedUsage(Usage):
    #: No field, since only a price needs it, and a store is not to hold it.
    _cached: Cached = Cached()


def with_cached(usage: Usage, cached: Cached) -> Usage:
    if not any(cached):
        return usage
    made = _CachedUsage(**dict(usage))
    made._cached = cached
    return made


def cached_in(usage: Usage) -> Cached:
    return usage._cached if isinstance(usage, _CachedUsage) else Cached()
