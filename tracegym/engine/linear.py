"""Faster linear layers on CPU, through oneDNN. All use of torch's private operators is here.

torch sends fp32 products to MKL, which on some processors runs at under half of oneDNN's rate.
"""

import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tracegym.engine.rounding import stochastic_round


@cache
def _available() -> bool:
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
    )


@cache
def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself, and torch is not held to AVX2. Emulated, it is slow."""
    return _available() and _wide() and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def suits(weight: Tensor) -> bool:
    """Whether oneDNN takes this weight."""
    usable = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bf16())
    return weight.is_cpu and usable and _available()


@cache
def _wide() -> bool:
    """oneDNN's lead is that it uses AVX-512 where MKL does not. Otherwise only packed weights gain."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def _on_intel() -> bool:
    """There MKL uses AVX-512 too, and has no kernel to compile for each new size of tree."""
    info = Path("/proc/cpuinfo")
    return "GenuineIntel" in (info.read_text() if info.exists() else platform.processor())


def leaves_to_torch(weight: Tensor) -> bool:
    """Whether torch's own product is faster for an unpacked weight in fp32."""
    return not (suits(weight) and _wide()) or _on_intel()


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, plus: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """inputs · weightᵀ + bias on any device, with no gradient. `plus` adds that of another such pair.

    The result is detached, or autograd would take it for a view, and forbid a model to change it in place.
    """
    result: Tensor
    if weight.dtype != torch.float32 or leaves_to_torch(weight):  # torch gives bf16 to oneDNN itself
        if plus is None:
            return nn.functional.linear(inputs, weight, bias).detach()
        # The large product adds to the small one as it writes its result. Added to a result that is already
        # rounded, or to the bias, a small one would vanish.
        result = inputs.new_empty(*inputs.shape[:-1], len(weight))
        rows = torch.mm(plus[0], plus[1].t(), out=result.view(-1, len(weight)))
        rows.addmm_(inputs.reshape(len(rows), -1), weight.t())
        if bias is not None:
            rows += bias
    elif plus is None:
        result = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    else:
        other = product(*plus).view(*inputs.shape[:-1], -1)
        result = torch.ops.mkldnn._linear_pointwise.binary(inputs, other, weight, bias, "add")
    return result.detach()


def packed_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`product` for a weight that suits oneDNN, kept in the order in which oneDNN reads it."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    run = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: run(inputs, packed, bias, "none", [], "")


def autocast_dtype(usual: Tensor) -> torch.dtype:
    """The type that products are computed in now."""
    device = usual.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else usual.dtype


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return product(gradient.contiguous(), ctx.weight.t()), None, None


class FastLinear(nn.Linear):
    """A linear layer that takes the faster way while its weights are frozen."""

    #: The weight in autocast's type, and the state of the weight that it was made from.
    _cast: tuple[object, Tensor] | None = None

    def frozen(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight and bias in the type to compute in; None if the usual way must be taken."""
        weight, bias = self.weight, self.bias
        if weight.requires_grad or (bias is not None and bias.requires_grad):
            return None
        if (dtype := autocast_dtype(weight)) == weight.dtype and (weight.is_cuda or suits(weight)):
            return weight, bias
        if not suits(weight):
            return None
        state = (dtype, weight.data_ptr(), weight._version)
        if self._cast is None or self._cast[0] != state:
            self._cast = state, stochastic_round(weight, dtype)
        return self._cast[1], None if bias is None else bias.to(dtype)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or (frozen := self.frozen()) is None:
            return super().forward(input)
        result: Tensor = _FrozenProduct.apply(input.to(frozen[0].dtype), *frozen)  # type: ignore[no-untyped-call]
        return result


def use_fast_linears(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = FastLinear
