"""The network under training, and the log-probabilities that it gives a tree's tokens."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from tracegym.core.progress import note
from tracegym.core.training import TrainSettings
from tracegym.plugins.models.hf.attention import TreeLayout
from tracegym.plugins.models.hf.model import HFModel
from tracegym.plugins.models.hf.weights import best_device, compute_dtype, load_weights
from tracegym.trainers.trees import Example, Tree, pack

#: For the activations of one tree. A longer path is run with gradient checkpointing.
_CPU_ACTIVATION_BYTES = 1500 << 20


class Policy:
    """Trains the network that `model` samples from. Dropout is off: a shared node would share its noise."""

    def __init__(self, model: HFModel, settings: TrainSettings, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.network, self._dtype = model, model.network, dtype
        self._reference: Any = None
        #: The PEFT wrapper, whose layers are put into `network` in place; None with full weights.
        self.lora: Any = None
        torch.manual_seed(settings.seed)
        with model.updating():
            if rank := settings.lora_rank:
                self.lora = _add_lora(self.network, rank)
            else:
                self.network.requires_grad_(True)
        _switch_off_dropout(self.network)
        self.tree_tokens = self._affordable_tokens()
        self._keeps_logits = "logits_to_keep" in inspect.signature(self.network.forward).parameters
        if model.cannot_branch:
            note(f"This architecture cannot branch ({model.cannot_branch}), so it gets one sequence a row.")

    @classmethod
    def load(cls, name: str, settings: TrainSettings) -> Self:
        device = best_device()
        dtype = {"auto": compute_dtype(device), "fp32": torch.float32, "bf16": torch.bfloat16}[
            settings.precision
        ]
        # Weights that are trained stay in fp32: bf16 would round small updates away.
        network, tokenizer = load_weights(name, device, dtype if settings.lora_rank else torch.float32)
        return cls(HFModel(network, tokenizer, f"hf:{name}"), settings, dtype)

    def parameters(self) -> list[torch.nn.Parameter]:
        return [each for each in self.network.parameters() if each.requires_grad]

    def pack(self, examples: Sequence[Example]) -> list[Tree]:
        return pack(examples, self.tree_tokens, branch=not self.model.cannot_branch)

    def logprobs(self, tree: Tree, temperature: float = 1.0) -> Tensor:
        """The log-probability of each of the tree's targets."""
        long = len(tree.trie) > self.tree_tokens and self.network.supports_gradient_checkpointing
        if long and not self.network.is_activation_checkpointing:
            self.network.activation_checkpointing_enable()
        # A layer checkpoints itself only in training mode. Its parts stay out of it, and so add no noise.
        for module in self.network.modules():
            module.training = long and isinstance(module, GradientCheckpointingLayer)
        return self._logprobs(self.network, tree, temperature)

    def fix_reference(self) -> None:
        """Make the present weights the reference of the KL term. With LoRA they are there already."""
        if self.lora is None:
            self._reference = copy.deepcopy(self.network).requires_grad_(False).eval()

    @torch.no_grad()
    def reference_logprobs(self, tree: Tree, temperature: float) -> Tensor:
        with nullcontext() if self.lora is None else self.lora.disable_adapter():
            return self._logprobs(self._reference or self.network, tree, temperature)

    def _logprobs(self, network: Any, tree: Tree, temperature: float) -> Tensor:
        device = network.device
        tensor = partial(torch.tensor, dtype=torch.long, device=device)
        nodes, rows = tensor(tree.sources).unique(return_inverse=True)
        inputs: dict[str, Any] = {"logits_to_keep": nodes} if self._keeps_logits else {}
        if not self.model.cannot_branch:
            inputs |= {"position_ids": tensor([tree.trie.depths]), "tree": TreeLayout(tree.runs, device)}
        with nullcontext() if self._dtype == torch.float32 else torch.autocast(device.type, self._dtype):
            logits = network(input_ids=tensor([tree.trie.tokens]), use_cache=False, **inputs).logits.squeeze(
                0
            )
        logits = (logits if self._keeps_logits else logits[nodes]).float()
        logprobs = torch.log_softmax(logits if temperature == 1 else logits / temperature, -1)
        return logprobs[rows, tensor(tree.targets)]

    def _affordable_tokens(self) -> int:
        config, device = self.network.config.get_text_config(), self.network.device
        budget = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _CPU_ACTIVATION_BYTES
        # A layer keeps about 24 hidden vectors for each token, and the loss three copies of the logits.
        each = (
            config.num_hidden_layers * 24 * config.hidden_size * self._dtype.itemsize + 12 * config.vocab_size
        )
        return int(min(max(budget // each, 256), 16384))


def _add_lora(network: torch.nn.Module, rank: int) -> Any:
    # Some mixtures of experts have a linear layer for a router, which returns more than a tensor.
    routers = [name for name, each in network.named_modules() if "Router" in type(each).__name__]
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=routers or None,
        task_type="CAUSAL_LM",
    )
    return get_peft_model(network, config)


def _switch_off_dropout(network: torch.nn.Module) -> None:
    """Some layers apply dropout themselves, and would do so whenever they are checkpointed."""
    for module in network.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and "dropout" in name:
                setattr(module, name, 0.0)


def per_token(tree: Tree, field: str, like: Tensor) -> Tensor:
    """A number that each example has, repeated for each of its targets."""
    return like.new_tensor([getattr(each, field) for each in tree.examples for _ in each.completion])
