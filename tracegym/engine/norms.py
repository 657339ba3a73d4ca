"""RMS normalisation in few passes over memory. transformers' takes about twenty, there and back."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tracegym.engine.linear import autocast_dtype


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


def _on_cuda(x: Tensor, weight: Tensor, epsilon: float, plus_one: bool) -> Tensor:
    with torch.autocast("cuda", enabled=False):
        normed = nn.functional.rms_norm(x, weight.shape, None if plus_one else weight, epsilon)
        # In bf16, 1 + w would round much of w away.
        return torch.addcmul(normed, normed, weight) if plus_one else normed


@cache
def _faster(kind: Any, epsilon: float, plus_one: bool) -> type:
    def forward(self: Any, x: Tensor) -> Any:
        weight = self.weight
        if x.is_cuda and x.dtype == weight.dtype:
            return _on_cuda(x, weight, epsilon, plus_one)
        trained = weight.requires_grad and torch.is_grad_enabled()
        if trained or not x.is_cpu or not x.dtype == weight.dtype == torch.float32:
            return kind.forward(self, x)
        weight = weight + 1 if plus_one else weight
        if not torch.is_grad_enabled():
            return _normalise(x, weight, epsilon)[0].to(autocast_dtype(x))
        return _FrozenNorm.apply(x, weight, epsilon, autocast_dtype(x))  # type: ignore[no-untyped-call]

    return type(kind.__name__, (kind,), {"forward": forward})


@torch.no_grad()
def use_fast_norms(network: nn.Module) -> None:
    """Only where a layer is seen to compute this very formula, with its weight or 1 + its weight."""
    for module in network.modules():
        weight = getattr(module, "weight", None)
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if type(module).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and epsilon:
            if weight.ndim != 1:
                continue
            x = torch.linspace(-1, 2, len(weight), device=weight.device)[None]
            found, kind = module(x).float(), type(module)
            for plus_one in (False, True):
                expected = _normalise(x, weight.float() + plus_one, epsilon)[0]
                if torch.allclose(found, expected, rtol=1e-5, atol=1e-7):
                    module.__class__ = _faster(kind, epsilon, plus_one)  # type: ignore[arg-type]
