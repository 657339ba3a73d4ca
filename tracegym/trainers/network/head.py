"""From hidden states to the log-probabilities of targets, with one chunk of logits in memory at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tracegym.engine.constraints import tempered
from tracegym.engine.linear import FastLinear, product

#: Just enough to pay for reading the weights. glibc maps a chunk over 32 MB anew, at a fault for each page.
_CPU_ROWS = 128
_GPU_BYTES = 512 << 20


@dataclass(frozen=True)
class Targets:
    """Each target token, and the row of logits that predicts it. Targets may share a row."""

    rows: Tensor
    tokens: Tensor
    #: For each row, the tokens that its grammar allowed the sampler, if it had one.
    masks: Sequence[bytes | None]
    temperature: float

    def chunks(self, size: int) -> Iterator[tuple[slice, Tensor, "Targets"]]:
        """A slice of the rows, the places of its targets among all, and those targets."""
        for start in range(0, len(self.masks), size):
            part = slice(start, start + size)
            places = ((self.rows >= start) & (self.rows < start + size)).nonzero()[:, 0]
            rows, tokens = self.rows[places] - start, self.tokens[places]
            yield part, places, Targets(rows, tokens, self.masks[part], self.temperature)

    def tempered(self, logits: Tensor) -> Tensor:
        """The logits as the sampler saw them."""
        return tempered(logits, self.temperature, self.masks)

    def pick(self, logits: Tensor) -> Tensor:
        return torch.log_softmax(self.tempered(logits.float()), -1)[self.rows, self.tokens]


def chunk_rows(vocabulary: int, *, on_cpu: bool) -> int:
    return _CPU_ROWS if on_cpu else max(1, _GPU_BYTES // (4 * vocabulary))


def chunked_logprobs(hidden: Tensor, head: nn.Linear, targets: Targets, *, frozen: bool) -> Tensor:
    """`hidden` has one row for each of the targets' masks.

    The two ways round differently, so a KL term's reference must take the way that its policy takes.
    """
    size = chunk_rows(head.out_features, on_cpu=hidden.is_cpu)
    if frozen:
        weight, bias = (head.frozen() if isinstance(head, FastLinear) else None) or (head.weight, head.bias)
        with torch.autocast(hidden.device.type, enabled=False):
            found: Tensor = _FrozenHead.apply(hidden.to(weight.dtype), weight, bias, targets, size)  # type: ignore[no-untyped-call]
        return found
    found = hidden.new_zeros(len(targets.tokens), dtype=torch.float32)
    for part, places, chunk in targets.chunks(size):
        found = found.index_copy(0, places, checkpoint(_pick, head, hidden[part], chunk, use_reentrant=False))
    return found


def _pick(head: nn.Linear, hidden: Tensor, targets: Targets) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # these are not centred, so on CPU they stay in fp32
        return targets.pick(head(hidden.to(head.weight.dtype)))


class _FrozenHead(torch.autograd.Function):
    """∂ log p(t) / ∂h = (W[t] - Σ p(v) W[v]) / T, so the logits need be neither kept nor computed again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, size: int
    ) -> Tensor:
        found = hidden.new_empty(len(targets.tokens), dtype=torch.float32)
        slopes = found.new_zeros(len(found), hidden.shape[1])
        for part, places, chunk in targets.chunks(size):
            logits = chunk.tempered(_centred_logits(hidden[part], weight, bias, chunk))
            peaks, likeliest = logits.max(-1, keepdim=True)
            picked = logits.sub_(peaks)[chunk.rows, chunk.tokens]
            # The likeliest token is kept out of the sum, or rounding would swamp the slope of a sure one.
            others = logits.exp_().scatter_(1, likeliest, 0.0)
            rest = others.sum(-1, keepdim=True).float()
            found[places] = picked - rest.log1p()[chunk.rows, 0]
            if ctx.needs_input_grad[0]:
                top = weight[likeliest[:, 0]].float()
                away = (product(others, weight.t()) - rest * top) / (1 + rest)
                slopes[places] = weight[chunk.tokens] - top[chunk.rows] - away[chunk.rows]
        ctx.slopes, ctx.rows, ctx.shape = slopes / targets.temperature, targets.rows, hidden.shape
        return found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        each = gradient[:, None] * ctx.slopes
        return each.new_zeros(ctx.shape).index_add_(0, ctx.rows, each), None, None, None, None


def _centred_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets) -> Tensor:
    """Logits run past 30, where bf16 has steps of a quarter. So there a target's is taken off each row first.

    That changes no probability, and the product takes it off before it rounds.
    """
    if weight.dtype == torch.float32:
        return product(hidden, weight, bias)
    own = torch.linalg.vecdot(hidden[targets.rows], weight[targets.tokens]).float()
    centres = own.new_full([len(hidden)], -torch.inf).scatter_reduce_(0, targets.rows, own, "amax")
    logits = torch.addmm(-centres[:, None].to(hidden.dtype), hidden, weight.t())
    return logits if bias is None else logits.add_(bias)


@torch.no_grad()
def has_plain_head(network: Any, **layout: Any) -> bool:
    """Whether the logits are just the output layer's. Some architectures cap or scale them."""
    head = network.get_output_embeddings()
    capped = getattr(network.config.get_text_config(), "final_logit_softcapping", None)
    if capped or not isinstance(head, nn.Linear) or network.base_model is network:
        return False
    inputs = {"input_ids": torch.tensor([[1, 2]], device=network.device), "use_cache": False, **layout}
    hidden, logits = network.base_model(**inputs)[0], network(**inputs).logits
    if hidden.shape[-1] != head.in_features or logits.shape[-1] != head.out_features:
        return False
    return torch.allclose(head(hidden).float(), logits.float(), rtol=1e-4, atol=1e-5)
