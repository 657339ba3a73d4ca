"""How many tokens a tree may have, and how many layers are computed again. `tracegym plan` shares it."""

from dataclasses import dataclass

from tracegym.core.settings import TrainSettings

#: The lengths of the two passes by which activations are measured.
PROBE_LENGTHS = (32, 64)
#: What a tree's activations usually get on CPU.
_CPU_ACTIVATION_BYTES = 1300 << 20
#: Every cut computes the prompt again, so a long one earns room for this many times its length.
_PROMPTS_KEPT = 3
#: A layer's input, which it keeps even if it is computed again, is about one part in this many of all.
_INPUT_PARTS = 12
#: How many budgets a checkpointed tree may span.
_MAX_STRETCH = 6
_MAX_TOKENS = 32768
#: An allowance on a GPU for what does not grow with the tree: a chunk of logits, and gathered keys.
_GPU_WORKING_BYTES = 2 << 30


@dataclass(frozen=True)
class Memory:
    """The bytes of one device, with the network loaded."""

    on_gpu: bool
    total: int
    free: int
    weights: int
    #: Of the weights that are trained.
    trained: int


@dataclass(frozen=True)
class Activations:
    """What a pass keeps for its gradient."""

    #: The bytes whatever its length, and those for each token.
    fixed: int
    each_token: int
    layers: int
    #: Whether it has tree attention, and only a chunk of logits at a time.
    chunked_tree: bool


@dataclass(frozen=True)
class TreeBudget:
    """The most tokens whose activations are all kept. A larger tree has some layers computed again."""

    most: int
    #: On CPU a tree stays at this size unless its prompt is long.
    usual: int

    def kept(self, prompt: int) -> int:
        """For a tree whose shortest prompt has this many tokens."""
        return min(self.most, max(self.usual, _PROMPTS_KEPT * prompt))


def tree_budget(
    settings: TrainSettings, memory: Memory, activations: Activations, *, reference_to_copy: bool = False
) -> TreeBudget:
    """The gradient and AdamW's two moments are yet to be made, and so may the KL term's reference be."""
    free = memory.free
    if settings.deterministic:  # how a batch is cut moves the last bits, and free memory varies
        free = memory.total * 7 // 8 - memory.weights if memory.on_gpu else 0
    free -= activations.fixed + (3 + reference_to_copy) * memory.trained
    lean = bool(settings.lora_rank) and activations.chunked_tree and settings.parallel != "fsdp"
    most, usual = (
        tokens_in(room, activations.each_token, activations.layers)
        for room in (_activation_bytes(free, memory.on_gpu, lean), _CPU_ACTIVATION_BYTES)
    )
    return TreeBudget(most, most if memory.on_gpu else usual)


def bytes_per_token(short: int, long: int) -> int:
    """From what passes of the two `PROBE_LENGTHS` keep."""
    return (long - short) // (PROBE_LENGTHS[1] - PROBE_LENGTHS[0])


def _activation_bytes(free: int, on_gpu: bool, lean: bool) -> int:
    """The part of the free memory that is given to a tree's activations.

    A `lean` pass makes little else. Whole logits, plain attention, a head that is trained and weights that
    are gathered all take memory for a moment, and do not shrink when layers are computed again.
    """
    if not on_gpu:
        return max(free // 3, _CPU_ACTIVATION_BYTES)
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
