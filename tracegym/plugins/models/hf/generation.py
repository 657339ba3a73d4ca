"""One reply while it is being sampled."""

import random
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False)
class Generation:
    """Has a random stream of its own, so its tokens do not depend on what else is in the batch."""

    prompt: list[int]
    max_tokens: int
    #: Whether the completion so far is a whole reply.
    is_complete: Callable[[list[int]], bool]
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    stream: random.Random = field(default_factory=random.Random)
    completion: list[int] = field(default_factory=list)
    #: At the sampling temperature (1 when greedy), before top-k and top-p.
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    policy_version: int = 0
    #: Left pending until the end, so that the caller can cancel it at any time.
    done: Future[None] = field(default_factory=Future)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.completion

    @property
    def active(self) -> bool:
        return self.finish_reason is None and not self.done.done()

    def sample(self, logits: Tensor) -> int:
        """Add one token, drawn from the next-token logits."""
        logprobs = torch.log_softmax(logits.float() / (self.temperature or 1.0), -1)
        token = self._draw(logprobs) if self.temperature else int(logprobs.argmax())
        self.completion.append(token)
        self.logprobs.append(float(logprobs[token]))
        if self.is_complete(self.completion):
            self.finish_reason = "stop"
        elif len(self.completion) >= self.max_tokens:
            self.finish_reason = "length"
        return token

    def _draw(self, logprobs: Tensor) -> int:
        chances, order = logprobs.exp(), None
        if self.top_k or (self.top_p is not None and self.top_p < 1):
            chances, order = chances.topk(min(self.top_k or len(chances), len(chances)))
            if self.top_p is not None:
                chances = chances[: int((chances.cumsum(0) < self.top_p * chances.sum()).sum()) + 1]
        # In fp32 a running sum would swallow the rare tokens. MPS has no fp64.
        totals = (chances.cpu() if chances.is_mps else chances).double().cumsum(0)
        index = int(torch.searchsorted(totals, totals[-1] * self.stream.random(), right=True))
        index = min(index, len(totals) - 1)
        return index if order is None else int(order[index])
