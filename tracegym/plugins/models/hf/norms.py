"""RMS normalisation on CPU in few passes over memory. transformers' takes about twenty, there and back."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tracegym.plugins.models.hf.linear import autocast_dtype


def _normalise(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """x·r·w, and r = (mean(x²) + ε)^-½."""
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    scale = scale.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return (x * scale).mul_(weight), scale


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        result, scale = _normalise(x, weight, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return result.to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        """r·(g·w - x·r²·mean(g·w·x))."""
        x, weight, scale = ctx.saved_tensors
        weighted = gradient * weight
        along = (weighted * x).mean(-1, keepdim=True).mul_(scale.square())
        return weighted.addcmul_(x, along, value=-1).mul_(scale), None, None, None


@cache
def _faster(kind: Any) -> type:
    def forward(self: Any, x: Tensor) -> Any:
        weight = self.weight
        if not x.is_cpu or not x.dtype == weight.dtype == torch.float32:
            return kind.forward(self, x)
        if not torch.is_grad_enabled():
            return _normalise(x, weight, self.variance_epsilon)[0].to(autocast_dtype(x))
        if weight.requires_grad:
            return kind.forward(self, x)
        return _FrozenNorm.apply(x, weight, self.variance_epsilon, autocast_dtype(x))  # type: ignore[no-untyped-call]

    return type(kind.__name__, (kind,), {"forward": forward})


@torch.no_grad()
def use_fast_norms(network: nn.Module) -> None:
    """Only where a layer is seen to compute this very formula: Gemma's, for one, adds 1 to its weight."""
    for module in network.modules():
        weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if type(module).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and epsilon:
            if not weight.is_cpu or weight.dtype != torch.float32 or weight.ndim != 1:
                continue
            x = torch.linspace(-1, 2, len(weight))[None]
            if torch.allclose(module(x), _normalise(x, weight, epsilon)[0], rtol=1e-5, atol=1e-7):
                kind: Any = type(module)
                module.__class__ = _faster(kind)
