"""Faster linear layers on CPU, through oneDNN. All use of torch's private operators is here.

torch sends fp32 products to MKL, which on some processors runs at under half of oneDNN's rate.
"""

import copy
import platform
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

#: Folding makes a second copy of the weights, which is not worth the memory for a larger model.
_MAX_FOLDED_BYTES = 4 << 30


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


@cache
def _available() -> bool:
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
    )


def _suits(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and _available()


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient.contiguous(), ctx.weight.t()), None, None


class FastLinear(nn.Linear):
    """A linear layer that takes the faster way while its weights are frozen."""

    def forward(self, input: Tensor) -> Tensor:
        trained = any(each.requires_grad for each in self.parameters())
        if trained or not _suits(self.weight) or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        result: Tensor = _FrozenProduct.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return result


def use_fast_linears(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is nn.Linear and _suits(module.weight):
            module.__class__ = FastLinear


class _PackedLinear(nn.Module):
    """Inference only: the weights are kept in the order in which oneDNN reads them."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        weight = layer.weight.detach()
        for adapter in getattr(layer, "lora_A", ()):
            weight = weight + layer.get_delta_weight(adapter)
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)

    def forward(self, inputs: Tensor) -> Tensor:
        return _product(inputs, self._packed, self.bias)


@torch.no_grad()
def for_sampling(network: Any) -> Any:
    """On CPU, a view of the network with LoRA folded in and the weights packed; elsewhere the network.

    It does not follow later updates of the weights.
    """
    parameters = list(network.parameters())
    if not all(map(_suits, parameters)) or sum(each.nbytes for each in parameters) > _MAX_FOLDED_BYTES:
        return network
    replaced: dict[int, Any] = {id(each): each for each in (*parameters, *network.buffers())}
    pending = [network]
    while pending:
        module = pending.pop()
        if isinstance(getattr(module, "base_layer", module), FastLinear):
            replaced[id(module)] = _PackedLinear(module)
        else:
            pending.extend(module.children())
    return copy.deepcopy(network, replaced)
