"""How much the sampler's cache holds. `tracegym plan` uses the same rules."""

from typing import NamedTuple

CPU_CACHE_BYTES = 640 << 20
#: How many recurrent states the cache holds. A reply takes two.
MIN_STATES, MAX_STATES = 4, 256
_MIN_TOKENS, _MAX_TOKENS = 4096, 1 << 19


class Capacity(NamedTuple):
    tokens: int
    #: How far `tokens` may grow for long conversations.
    most_tokens: int
    #: For recurrent states.
    slots: int


def capacity_for(free: int, token_bytes: int, state_bytes: int, *, on_gpu: bool) -> Capacity:
    """The cache takes half of a GPU's `free` memory, or a fixed amount on CPU. States get half of that.

    The bytes are those of all layers together.
    """
    room, slots = free // 2 if on_gpu else CPU_CACHE_BYTES, 0
    if state_bytes:
        room //= 2
        slots = min(max(max(room, free // 8) // state_bytes, MIN_STATES), MAX_STATES)

    def tokens_in(size: int) -> int:
        return min(max(size // max(token_bytes, 1), _MIN_TOKENS), _MAX_TOKENS)

    return Capacity(tokens_in(room), tokens_in(free // 4), slots)


def least_tokens(prompt: int, pass_tokens: int) -> int:
    """A prompt that fills the cache by itself still needs room for the replies that share it."""
    return min(2 * prompt, prompt * 4 // 3 + 2 * pass_tokens)
