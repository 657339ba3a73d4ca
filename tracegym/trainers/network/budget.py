"""How many tokens a tree may have, and how many layers are computed again. `tracegym plan` shares it."""

#: What a tree's activations usually get on CPU.
CPU_ACTIVATION_BYTES = 1300 << 20
#: Every cut computes the prompt again, so a long one earns room for this many times its length.
PROMPTS_KEPT = 3
#: A layer's input, which it keeps even if it is computed again, is about one part in this many of all.
_INPUT_PARTS = 12
#: How many budgets a checkpointed tree may span.
_MAX_STRETCH = 6
_MAX_TOKENS = 32768
#: An allowance on a GPU for what does not grow with the tree: a chunk of logits, and gathered keys.
_GPU_WORKING_BYTES = 2 << 30


def activation_bytes(free: int, on_gpu: bool, lean: bool) -> int:
    """The part of the free memory that is given to a tree's activations.

    A `lean` pass makes little else. Whole logits, plain attention, a head that is trained and weights that
    are gathered all take memory for a moment, and do not shrink when layers are computed again.
    """
    if not on_gpu:
        return max(free // 3, CPU_ACTIVATION_BYTES)
    return (free - _GPU_WORKING_BYTES) * 7 // 8 if lean else free // 3


def tokens_in(budget: int, each: int, layers: int) -> int:
    """How many tokens fit in `budget` bytes, if each keeps `each`, beside one layer's worth of gradients."""
    return min(max(budget // (each + each // max(layers, 1)), 256), _MAX_TOKENS)


def stretch(layers: int) -> int:
    """How many times the budget a tree may be, if layers can be computed again."""
    return min(max(layers // 6, 1), _MAX_STRETCH)


def recomputed_share(tokens: int, kept: int) -> float:
    """The share of layers whose activations do not fit in the room for `kept` tokens."""
    return min(1.0, max(0.0, 1 - kept / tokens) * _INPUT_PARTS / (_INPUT_PARTS - 1))
