"""The network as the sampler runs it on CPU: LoRA folded in, and the weights packed for oneDNN."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tracegym.plugins.models.hf.linear import FastLinear, packed_product, suits

#: Folding makes a second copy of the weights, which is not worth the memory for a larger model.
_MAX_FOLDED_BYTES = 4 << 30


class _FoldedLinear(nn.Module):
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self._dtype = layer.weight, layer.bias, dtype
        weight = layer.weight.detach().to(dtype)
        for adapter in getattr(layer, "lora_A", ()):
            up, down = layer.lora_B[adapter].weight, layer.lora_A[adapter].weight
            weight = torch.addmm(weight.float(), up, down, alpha=layer.scaling[adapter])
            weight = weight if dtype == torch.float32 else _rounded_at_random(weight)
        self._product = packed_product(weight, None if self.bias is None else self.bias.to(dtype))

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product(inputs.to(self._dtype))


def _rounded_at_random(weight: Tensor) -> Tensor:
    """To bf16, up or down by chance in proportion. To the nearest, a small update would be rounded away."""
    bits = weight.view(torch.int32).add_(_dither(weight.numel()).view(weight.shape))
    return bits.bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


@cache
def _dither(count: int) -> Tensor:
    return torch.randint(1 << 16, (count,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def for_sampling(network: Any, dtype: torch.dtype) -> Any:
    """On CPU, a view of an fp32 network whose layers multiply in `dtype`; elsewhere the network.

    It does not follow later updates of the weights. Logits stay in fp32: in bf16 they are off by up to 0.1.
    """
    parameters = list(network.parameters())
    foldable = all(each.dtype == torch.float32 and suits(each) for each in parameters)
    if not foldable or sum(each.nbytes for each in parameters) > _MAX_FOLDED_BYTES:
        return network
    replaced: dict[int, Any] = {id(each): each for each in (*parameters, *network.buffers())}
    pending, head = [network], network.get_output_embeddings()
    while pending:
        module = pending.pop()
        if isinstance(getattr(module, "base_layer", module), FastLinear):
            replaced[id(module)] = _FoldedLinear(module, torch.float32 if module is head else dtype)
        else:
            pending.extend(module.children())
    return copy.deepcopy(network, replaced)
