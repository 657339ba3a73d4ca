"""The network as the sampler runs it. On CPU, LoRA is folded in and the weights are packed for oneDNN."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from tracegym.engine.linear import FastLinear, leaves_to_torch, packed_product, suits
from tracegym.engine.rounding import stochastic_round

#: Folding makes a second copy of the weights, which is not worth the memory for a larger model.
MAX_FOLDED_BYTES = 4 << 30
#: From this many rows on, packed weights save nothing, and MKL is up to a tenth faster than oneDNN.
_MANY_ROWS = 192


class _FoldedLinear(nn.Module):
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self._dtype = layer.weight, layer.bias, dtype
        weight = stochastic_round(layer.weight.detach(), dtype)
        for adapter in getattr(layer, "lora_A", ()):
            up, down = layer.lora_B[adapter].weight, layer.lora_A[adapter].weight
            weight = stochastic_round(
                torch.addmm(weight.float(), up, down, alpha=layer.scaling[adapter]), dtype
            )
        self._product = packed_product(weight, None if self.bias is None else self.bias.to(dtype))
        unchanged = dtype == self.weight.dtype == torch.float32 and not hasattr(layer, "lora_A")
        self._most_rows = _MANY_ROWS if unchanged and leaves_to_torch(weight) else math.inf

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._dtype)
        if inputs.numel() >= self._most_rows * inputs.shape[-1]:
            return nn.functional.linear(inputs, self.weight, self.bias)
        return self._product(inputs)


class _AdaptedLinear(nn.Module):
    """PEFT's layer takes twice as many operations, and a pass of few tokens waits for each to be launched.

    `linear.product` adds in another order, and launches one more operation for a bias.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        [adapter] = layer.lora_A
        self.weight, self.bias = layer.weight, layer.bias
        self._down = layer.lora_A[adapter].weight.to(self.weight.dtype).t()
        self._up = (layer.lora_B[adapter].weight * layer.scaling[adapter]).to(self.weight.dtype).t()

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = nn.functional.linear(rows, self.weight, self.bias).addmm_(rows @ self._down, self._up)
        return outputs.view(*inputs.shape[:-1], -1)


@torch.no_grad()
def for_sampling(network: Any, dtype: torch.dtype) -> Any:
    """A view of the network that does not follow later updates. On CPU, fp32 layers multiply in `dtype`.

    There the logits stay in fp32: in bf16 they are off by up to 0.1.
    """
    parameters = list(network.parameters())
    foldable = all(each.dtype == torch.float32 and suits(each) for each in parameters)
    foldable = foldable and sum(each.nbytes for each in parameters) <= MAX_FOLDED_BYTES
    replaced: dict[int, Any] = {}
    pending, head = [network], network.get_output_embeddings()
    while pending:
        module = pending.pop()
        if not isinstance(getattr(module, "base_layer", module), FastLinear):
            pending.extend(module.children())
        elif foldable:
            replaced[id(module)] = _FoldedLinear(module, torch.float32 if module is head else dtype)
        elif hasattr(module, "base_layer"):
            replaced[id(module)] = _AdaptedLinear(module)
    shared = {id(each): each for each in (*parameters, *network.buffers())}
    return copy.deepcopy(network, shared | replaced) if replaced else network
