"""One reply while it is being sampled, and how its next token is drawn on the device."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from llguidance import LLMatcher
from torch import Tensor

from tracegym.engine.constraints import tempered
from tracegym.engine.tokens import Alternatives

#: A draw finds its block of tokens first, so that no running sum covers the whole vocabulary.
_BLOCK = 256


class SamplingRule(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    #: How many of the likeliest tokens are reported beside the one that is drawn.
    alternatives: int = 0


class Draw(NamedTuple):
    #: Of the logits.
    row: int
    rule: SamplingRule
    #: The tokens that a grammar allows.
    mask: bytes | None
    #: Uniform from 0 to 1. The token is the one at which the running sum of chances passes it.
    point: float


#: A token, its log-probability before top-k and top-p, and the likeliest tokens with theirs.
Chosen = tuple[int, float, Alternatives]


def choose(logits: Tensor, draws: Sequence[Draw]) -> list[Chosen]:
    logits = logits.cpu() if logits.is_mps else logits  # it has no fp64
    alike, found = defaultdict[SamplingRule, list[int]](list), dict[int, Chosen]()
    for at, draw in enumerate(draws):
        alike[draw.rule].append(at)
    for rule, places in alike.items():
        found.update(zip(places, _choose(logits, rule, [draws[at] for at in places]), strict=True))
    if any(math.isnan(logprob) for _, logprob, _ in found.values()):
        raise FloatingPointError("the model's logits are not finite")
    return [found[at] for at in range(len(draws))]


def _choose(logits: Tensor, rule: SamplingRule, draws: Sequence[Draw]) -> list[Chosen]:
    # Rollouts that are still identical share a row, and so the work of normalising it.
    distinct = {key: at for at, key in enumerate(dict.fromkeys((draw.row, draw.mask) for draw in draws))}
    numbers = [row for row, _ in distinct] + [distinct[draw.row, draw.mask] for draw in draws]
    sources, rows = torch.tensor(numbers, device=logits.device).split([len(distinct), len(draws)])
    masks = [mask for _, mask in distinct]
    logits = logits.index_select(0, sources).float()
    logprobs = tempered(logits, rule.temperature or 1, masks).log_softmax(-1)
    if rule.temperature:
        points = logits.new_tensor([[draw.point] for draw in draws], dtype=torch.float64)
        chances, order = _likeliest(logprobs.exp(), rule)
        tokens = _drawn(chances, rows, points)
        tokens = tokens if order is None else order[rows, tokens]
    else:
        tokens = logprobs.argmax(-1)[rows]
    others = _alternatives(logprobs, rows, rule.alternatives) if rule.alternatives else [()] * len(draws)
    return list(zip(tokens.tolist(), logprobs[rows, tokens].tolist(), others, strict=True))


def _alternatives(logprobs: Tensor, rows: Tensor, count: int) -> Sequence[Alternatives]:
    """Those that a grammar forbids are left out."""
    values, tokens = (each[rows].tolist() for each in logprobs.topk(min(count, logprobs.shape[1])))
    return [
        [(token, value) for token, value in zip(*row, strict=True) if value > -math.inf]
        for row in zip(tokens, values, strict=True)
    ]


def _likeliest(chances: Tensor, rule: SamplingRule) -> tuple[Tensor, Tensor | None]:
    """The chances that top-k and top-p leave, and their tokens if they are no longer in order."""
    if not rule.top_k and (rule.top_p is None or rule.top_p >= 1):
        return chances, None
    chances, order = chances.topk(min(rule.top_k or chances.shape[1], chances.shape[1]))
    if rule.top_p is not None:
        chances[:, 1:] *= (chances.cumsum(1) < rule.top_p * chances.sum(1, keepdim=True))[:, :-1]
    return chances, order


def _drawn(chances: Tensor, rows: Tensor, points: Tensor) -> Tensor:
    """The running sums are in fp64: in fp32 they would swallow the rare tokens."""
    count = chances.shape[1]
    if short := -count % _BLOCK:
        chances = torch.nn.functional.pad(chances, (0, short))
    blocks = chances.unflatten(1, (-1, _BLOCK))
    sums = blocks.sum(-1)[rows].double()
    totals = sums.cumsum(1)
    points = points * totals[:, -1:]
    block = _passing(totals, points)
    points -= totals.gather(1, block) - sums.gather(1, block)
    within = _passing(blocks[rows, block[:, 0]].double().cumsum(1), points.clamp_(min=0))
    return (block * _BLOCK + within)[:, 0].clamp_(max=count - 1)


def _passing(totals: Tensor, points: Tensor) -> Tensor:
    """The first total above the point. If rounding leaves none, the last one that added anything."""
    return ((totals <= points) & (totals < totals[:, -1:])).sum(1, keepdim=True)


@dataclass(eq=False)
class Generation:
    """Has a random stream of its own, so its tokens do not depend on what else is in the batch."""

    prompt: list[int]
    max_tokens: int
    #: Whether the completion so far is a whole reply.
    is_complete: Callable[[list[int]], bool]
    rule: SamplingRule = field(default_factory=SamplingRule)
    stream: random.Random = field(default_factory=random.Random)
    #: Holds the reply to a grammar.
    matcher: LLMatcher | None = None
    #: Called on the sampler's thread after each pass, so it must be quick and never raise.
    on_pass: Callable[[], None] | None = None
    completion: list[int] = field(default_factory=list)
    #: At the sampling temperature (1 when greedy) and within the grammar, before top-k and top-p.
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)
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

    def _add(self, token: int, logprob: float, alternatives: Alternatives) -> None:
        self._point = None
        self.completion.append(token)
        self.logprobs.append(logprob)
        if self.rule.alternatives:
            self.alternatives.append(alternatives)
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
