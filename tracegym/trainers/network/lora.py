"""PEFT's LoRA, with each layer's products done as one operation."""

from functools import cache
from typing import Any, cast

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear
from torch import Tensor
from torch.nn.functional import silu

from tracegym.core.settings import TrainSettings
from tracegym.engine.linear import FastLinear, product
from tracegym.trainers.network.loading import import_bitsandbytes


def add_lora(network: torch.nn.Module, settings: TrainSettings) -> Any:
    """Put LoRA into every linear layer, in place, and return PEFT's wrapper."""
    # Some mixtures of experts have a linear layer for a router, which returns more than a tensor.
    routers = [name for name, each in network.named_modules() if "Router" in type(each).__name__]
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_scale * settings.lora_rank,
        target_modules="all-linear",
        exclude_modules=routers or None,
        task_type="CAUSAL_LM",
    )
    import_bitsandbytes()
    wrapper = get_peft_model(network, config)
    for module in network.modules():
        if type(module) is Linear and isinstance(module.base_layer, FastLinear):
            module.__class__ = _FusedLinear
    for module in network.modules():
        if _is_gated(module):
            module.__class__ = _gated(cast(Any, type(module)))
    return wrapper


class _FusedLinear(Linear):  # type: ignore[misc]
    def operands(self) -> tuple[Any, ...] | None:
        """A, B, s, W and the bias; None if PEFT's way must be taken."""
        if self.disable_adapters or self.merged or (frozen := self.base_layer.frozen()) is None:
            return None
        [name] = self.active_adapters
        return self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name], *frozen

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (operands := self.operands()) is None:
            return super().forward(x, *args, **kwargs)
        return _Product.apply(x.to(operands[3].dtype), None, *operands)  # type: ignore[no-untyped-call]


@torch.no_grad()
def _is_gated(module: Any) -> bool:
    """Whether it is seen to compute down(silu(gate(x))·up(x)), even of large inputs: some clip them."""
    parts = [getattr(module, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    if not all(isinstance(each, _FusedLinear) for each in parts) or not hasattr(module, "act_fn"):
        return False
    gate, up, down = cast(list[Any], parts)
    x = torch.linspace(-30, 60, gate.in_features).to(gate.weight)[None, None]
    return torch.equal(module(x), down(silu(gate(x)) * up(x)))


@cache
def _gated(kind: Any) -> type:
    def forward(self: Any, x: Tensor) -> Any:
        if not isinstance(self.down_proj, _FusedLinear) or (operands := self.down_proj.operands()) is None:
            return kind.forward(self, x)
        return _Product.apply(self.up_proj(x), self.gate_proj(x), *operands)  # type: ignore[no-untyped-call]

    return type(kind.__name__, (kind,), {"forward": forward})


class _Product(torch.autograd.Function):
    """y = h·Wᵀ + s·(h·Aᵀ)·Bᵀ, with W frozen. h is x, or silu(gate)·x, which is not kept but made again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, *operands: Any) -> Tensor:
        down, up, ctx.scale, ctx.weight, bias = operands
        down, up = down.to(x.dtype), (up * ctx.scale).to(x.dtype)
        inputs = x if gate is None else silu(gate).mul_(x)
        low = product(inputs.reshape(-1, x.shape[-1]), down)
        ctx.save_for_backward(x, gate, low, down, up)
        return product(inputs, ctx.weight, bias, plus=(low, up))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, low, down, up = ctx.saved_tensors
        gradient = gradient.reshape(len(low), -1).contiguous()
        opening = None if gate is None else silu(gate)
        rows = (x if opening is None else opening * x).reshape(len(low), -1)
        of_low, of_x, of_gate = product(gradient, up.t()), None, None
        of_down = product(of_low.t(), rows.t())
        of_up = product(low.t(), gradient.t()).t() * ctx.scale
        del rows
        if any(ctx.needs_input_grad[:2]):
            of_x = product(gradient, ctx.weight.t(), plus=(of_low, down.t())).view(x.shape)
            if opening is not None:
                of_x, of_gate = opening.mul_(of_x), of_x.mul_(x)
                torch.ops.aten.silu_backward.grad_input(of_gate, gate, grad_input=of_gate)
        return of_x, of_gate, of_down, of_up, None, None, None
