"""One reply while it is being sampled."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from llguidance import LLMatcher
from torch import Tensor

from tracegym.plugins.models.hf.choices import Draw, Rule, choose


@dataclass(eq=False)
class Generation:
    """Has a random stream of its own, so its tokens do not depend on what else is in the batch."""

    prompt: list[int]
    max_tokens: int
    #: Whether the completion so far is a whole reply.
    is_complete: Callable[[list[int]], bool]
    rule: Rule = field(default_factory=Rule)
    stream: random.Random = field(default_factory=random.Random)
    #: Holds the reply to a grammar.
    matcher: LLMatcher | None = None
    completion: list[int] = field(default_factory=list)
    #: At the sampling temperature (1 when greedy) and within the grammar, before top-k and top-p.
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    #: Of the weights that gave its first token.
    policy_version: int = 0
    #: Left pending until the end, so that the caller can cancel it at any time.
    done: Future[None] = field(default_factory=Future)
    #: Kept until its token is added, since a pass that fails is made again.
    _point: float | None = None

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.completion

    @property
    def active(self) -> bool:
        return self.finish_reason is None and not self.done.done()

    def _draw(self, row: int) -> Draw | None:
        mask = self.matcher.compute_bitmask() if self.matcher else None
        if self.matcher and self.matcher.is_error():
            self.finish_reason = "error"
            return None
        self._point = self.stream.random() if self._point is None else self._point
        return Draw(row, self.rule, mask, self._point)

    def _add(self, token: int, logprob: float) -> None:
        self._point = None
        self.completion.append(token)
        self.logprobs.append(logprob)
        if self.is_complete(self.completion):
            self.finish_reason = "stop"
        elif len(self.completion) >= self.max_tokens:
            self.finish_reason = "length"
        elif self.matcher:
            self.matcher.consume_token(token)


def sample(logits: Tensor, rows: Sequence[tuple[Generation, int]]) -> None:
    """Add a token to each reply, from its row of the logits."""
    draws = {generation: draw for generation, row in rows if (draw := generation._draw(row))}
    for generation, chosen in zip(draws, choose(logits, list(draws.values())), strict=True):
        generation._add(*chosen)
