"""A model's dimensions, from its config. The network is built on the meta device, with no weights."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from tracegym.core.checkpoint import locate_model
from tracegym.core.errors import InputError
from tracegym.engine.dimensions import Recurrence, context_of, heads_of
from tracegym.engine.tree.branching import obstacle

_KINDS = {"full_attention": "full", "sliding_attention": "sliding", "chunked_attention": "sliding"}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Layer:
    #: full, sliding or recurrent.
    kind: str
    parameters: int
    #: The inputs and outputs of each linear layer, which are what LoRA adapts and QLoRA quantises.
    linears: tuple[tuple[int, int], ...]
    #: How many numbers its norms take for a token.
    normed: int

    @property
    def linear_parameters(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.linears)


@dataclass(frozen=True)
class Shape:
    config: Any
    parameters: int
    layers: tuple[Layer, ...]
    hidden: int
    #: The width of the feed-forward part, over all the experts that a token visits.
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    window: int | None
    recurrence: Recurrence | None
    experts: int
    context: int
    branches: bool
    plain_head: bool
    recomputes: bool
    #: Whether its feed-forward part is down(silu(gate)·up).
    gated: bool

    @property
    def linear_parameters(self) -> int:
        return sum(layer.linear_parameters for layer in self.layers)

    @property
    def kinds(self) -> dict[str, int]:
        return dict(Counter(layer.kind for layer in self.layers))


def read_shape(name: str) -> Shape:
    source = locate_model(name)
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        with torch.device("meta"):
            network = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # the hub's client and each architecture have errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot read the config of {name}. Check that it names a language model on huggingface.co. "
            f"With no network, give --model a folder with its config.json. The cause: {cause}"
        ) from error
    return shape_of(network)


def shape_of(network: Any) -> Shape:
    config = network.config.get_text_config()
    if getattr(config, "is_heterogeneous", False) or isinstance(
        getattr(config, "intermediate_size", 0), list
    ):
        raise InputError(f"The layers of {config.model_type} differ in their sizes, so it cannot be planned.")

    def get(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    hidden, count = config.hidden_size, config.num_hidden_layers
    heads, kv_heads, size = heads_of(config)
    window = get("sliding_window", "attention_chunk_size")
    usual = "sliding_attention" if window else "full_attention" if get("num_attention_heads") else "recurrent"
    types = get("layer_types") or [usual] * count
    lists = (each for each in network.get_decoder().modules() if isinstance(each, nn.ModuleList))
    if (blocks := next((each for each in lists if len(each) == len(types)), None)) is None:
        raise InputError(f"The layers of {config.model_type} cannot be found, so it cannot be planned.")
    inner, experts = get("intermediate_size", "n_inner", "ffn_dim") or 4 * hidden, get(*_EXPERTS) or 0
    if experts > 1:
        inner = (get("moe_intermediate_size") or inner) * (get("num_experts_per_tok") or 1)
        inner += get("shared_expert_intermediate_size") or 0
    return Shape(
        config=config,
        parameters=sum(each.numel() for each in network.parameters()),
        layers=tuple(
            _layer(block, _KINDS.get(kind, "recurrent"), hidden, (heads + kv_heads) * size)
            for block, kind in zip(blocks, types, strict=True)
        ),
        hidden=hidden,
        inner=inner,
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        vocabulary=config.vocab_size,
        window=window,
        recurrence=_recurrence(config),
        experts=experts if experts > 1 else 0,
        context=context_of(config),
        branches="recurrent" not in types
        and not obstacle(network)
        and not get("attn_logit_softcapping")
        and not any(name.endswith(".sinks") for name, _ in network.named_parameters()),
        plain_head=not get("final_logit_softcapping") and get("logit_scale", "logits_scaling") in (None, 1),
        recomputes=network.supports_gradient_checkpointing,
        gated=get("hidden_act") == "silu" and hasattr(getattr(blocks[0], "mlp", None), "gate_proj"),
    )


def _recurrence(config: Any) -> Recurrence | None:
    if not (heads := getattr(config, "linear_num_value_heads", None)):
        return None
    key, value = config.linear_key_head_dim, config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * key + heads * value
    return Recurrence(heads, key, value, channels, config.linear_conv_kernel_dim)


def _layer(block: nn.Module, kind: str, hidden: int, queries_and_keys: int) -> Layer:
    linears = [
        (each.in_features, each.out_features) for each in block.modules() if isinstance(each, nn.Linear)
    ]
    linears += [(each.nx, each.nf) for each in block.modules() if isinstance(each, Conv1D)]
    normed = hidden * sum("Norm" in type(each).__name__ for each in block.children())
    normed += queries_and_keys * any(name.endswith("q_norm") for name, _ in block.named_modules())
    return Layer(kind, sum(each.numel() for each in block.parameters()), tuple(linears), normed)
