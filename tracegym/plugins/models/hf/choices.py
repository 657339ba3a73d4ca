"""From logits to tokens, on the device that holds them. Only the tokens and their chances come back."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracegym.plugins.models.hf.constraints import tempered

#: A draw finds its block of tokens first, so that no running sum covers the whole vocabulary.
_BLOCK = 256


class Rule(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None


class Draw(NamedTuple):
    #: Of the logits.
    row: int
    rule: Rule
    #: The tokens that a grammar allows.
    mask: bytes | None
    #: Uniform from 0 to 1. The token is the one at which the running sum of chances passes it.
    point: float


def choose(logits: Tensor, draws: Sequence[Draw]) -> list[tuple[int, float]]:
    """A token for each draw, with its log-probability before top-k and top-p."""
    logits = logits.cpu() if logits.is_mps else logits  # it has no fp64
    alike, found = defaultdict[Rule, list[int]](list), dict[int, tuple[int, float]]()
    for at, draw in enumerate(draws):
        alike[draw.rule].append(at)
    for rule, places in alike.items():
        found.update(zip(places, _choose(logits, rule, [draws[at] for at in places]), strict=True))
    if any(math.isnan(logprob) for _, logprob in found.values()):
        raise FloatingPointError("the model's logits are not finite")
    return [found[at] for at in range(len(draws))]


def _choose(logits: Tensor, rule: Rule, draws: Sequence[Draw]) -> list[tuple[int, float]]:
    # Rollouts that are still identical share a row, and so the work of normalising it.
    distinct = {key: at for at, key in enumerate(dict.fromkeys((draw.row, draw.mask) for draw in draws))}
    numbers = [row for row, _ in distinct] + [distinct[draw.row, draw.mask] for draw in draws]
    sources, rows = torch.tensor(numbers, device=logits.device).split([len(distinct), len(draws)])
    masks = [mask for _, mask in distinct]
    logprobs = tempered(logits.index_select(0, sources), rule.temperature or 1, masks).log_softmax(-1)
    if rule.temperature:
        points = logits.new_tensor([[draw.point] for draw in draws], dtype=torch.float64)
        chances, order = _likeliest(logprobs.exp(), rule)
        tokens = _drawn(chances, rows, points)
        tokens = tokens if order is None else order[rows, tokens]
    else:
        tokens = logprobs.argmax(-1)[rows]
    return list(zip(tokens.tolist(), logprobs[rows, tokens].tolist(), strict=True))


def _likeliest(chances: Tensor, rule: Rule) -> tuple[Tensor, Tensor | None]:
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
