"""Which tokens a grammar allows next. The sampler and the trainer take their masks from here."""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from tracegym.core.errors import InputError


class Constraints:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], logits: int) -> None:
        self._tokenizer, self._stop_ids, self._logits = tokenizer, sorted(stop_ids), logits
        self._compiled = lru_cache(maxsize=64)(self._compile)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        try:
            return from_tokenizer(self._tokenizer, max(self._logits, len(self._tokenizer)), self._stop_ids)
        except ValueError as error:
            raise InputError(
                f"Cannot honour tool_choice or response_format with this model's tokenizer: {error}"
            ) from error

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().strip().partition("\n")[0]
            raise InputError(f"Cannot honour the request's schema: {cause}. Simplify the schema.")
        return matcher

    def matcher(self, grammar: str) -> LLMatcher:
        """At the start of a reply."""
        return self._compiled(grammar).deep_copy()

    def masks(self, grammar: str, completion: Sequence[int]) -> list[bytes]:
        """The mask under which each token of a completion was sampled."""
        matcher, masks = self.matcher(grammar), []
        for token in completion:
            masks.append(matcher.compute_bitmask())
            matcher.consume_token(token)
        return masks


def tempered(logits: Tensor, temperature: float, masks: Sequence[bytes | None]) -> Tensor:
    """Rows of logits as they are sampled from. A row's mask has one bit for each token that is allowed."""
    logits = logits if temperature == 1 else logits / temperature
    if not (width := max(len(mask or b"") for mask in masks)):
        return logits
    packed = bytearray(b"".join(mask or b"\xff" * width for mask in masks))
    octets = torch.frombuffer(packed, dtype=torch.uint8).to(logits.device).view(len(masks), width, 1)
    bits = octets & (1 << torch.arange(8, dtype=torch.uint8, device=logits.device))
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
