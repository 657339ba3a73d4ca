"""The network under training, and the log-probabilities that it gives a tree's tokens."""

import copy
import inspect
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from tracegym.core.errors import TracegymError
from tracegym.core.settings import DAggerSettings, GRPOSettings, RoundSettings, SFTSettings, TrainSettings
from tracegym.core.system.progress import note
from tracegym.engine.networks import best_device
from tracegym.engine.resources import Cores, free_bytes
from tracegym.engine.rounding import needs_rounding
from tracegym.engine.sampler.model import HFModel
from tracegym.engine.tokens import TokenModel
from tracegym.engine.tree.attention import Kernel, TreeLayout
from tracegym.engine.tree.branching import best_kernel, use_delta_kernels
from tracegym.trainers.network import budget
from tracegym.trainers.network.control_tokens import distinct_rows, set_rows
from tracegym.trainers.network.head import Targets, chunked_logprobs, has_plain_head
from tracegym.trainers.network.loading import load_model, types_for, within_memory
from tracegym.trainers.network.lora import add_lora
from tracegym.trainers.trees import Example, Tree, pack

T = TypeVar("T")
#: The longest that a first tree waits for the sampler. A later one waits as long as the last one took.
_FIRST_TURN_SECONDS = 2.0


class Policy:
    """Trains the network that `model` samples from.

    An update is `pack`, a loss on the `logprobs` of each tree under `gradient`, and then `step`, all inside
    `learning`. Dropout is off, since a shared node would share its noise.
    """

    processes = 1
    #: Of several processes, only the first prints.
    _leads = True
    #: Whether the sampler is answering requests during an update.
    _takes_turns = False

    def __init__(self, model: HFModel, settings: TrainSettings, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.network, self._dtype = model, model.network, dtype
        self.settings = settings
        if not isinstance(settings, RoundSettings):  # an episode's requests bring the variables themselves
            model.chat = model.chat.with_defaults(settings.chat_template_kwargs)
        self._reference: Any = None
        #: The PEFT wrapper, whose layers are put into `network` in place; None with full weights.
        self.lora: Any = None
        #: What answers the episodes' requests: `model`, or the servers that are given its weights.
        self.sampler: TokenModel = model
        #: Gives the weights to the server that samples. None where `model` does.
        self.publish: Callable[[], None] | None = None
        #: For a server on this GPU: inside the block, it has given up its memory.
        self.server_sleeps: Callable[[], AbstractContextManager[None]] | None = None
        self.kernel: Kernel = "blocks"
        self._rounded = needs_rounding(model.name.removeprefix("hf:"), self.network.dtype)
        #: How many tokens training has put through the network.
        self.tokens_computed = 0
        #: The output rows that differ from the loaded model's before any training, by token.
        self.new_rows = self._control_token_rows()
        self._make_trainable()
        self._modules = list(self.network.modules())
        text = self.network.get_decoder().modules()  # a vision tower has layers too
        self._layers = [each for each in text if isinstance(each, GradientCheckpointingLayer)]
        self._distribute()
        probe = partial(has_plain_head, self.network, **self._layout(Tree([Example([1, 2], [3])])))
        with torch.no_grad():
            self._plain_head = self._forward(self.network, probe)
        self._keeps_logits = "logits_to_keep" in inspect.signature(self.network.forward).parameters
        self._choose_kernels()
        self.budget = self._tree_budget()
        if model.cannot_branch and self._leads:
            note(f"This architecture cannot branch ({model.cannot_branch}), so it gets one sequence a row.")

    @classmethod
    @within_memory()
    def load(cls, name: str, settings: TrainSettings) -> Self:
        device = best_device()
        types = types_for(settings, device)
        return cls(load_model(name, settings, device, types), settings, types.compute)

    def pack(self, examples: Sequence[Example]) -> list[Tree]:
        """The examples as prefix trees, cut so that they cost least.

        A cut computes a prefix again, and a tree that is past the budget some of its layers.
        """
        shortest = min((len(each.prompt) for each in examples), default=0)
        kept = self.budget.kept(shortest)
        budgets = [kept]
        if self.network.supports_gradient_checkpointing and self._plain_head:
            budgets.append(kept * budget.stretch(len(self._layers)))
        packings = [pack(examples, size, branch=not self.model.cannot_branch) for size in budgets]
        for tree in chain(*packings):
            tree.kept_tokens = kept
        return min(packings, key=lambda trees: sum(len(t.trie) * (2 + self._recomputed(t)) for t in trees))

    def logprobs(self, tree: Tree, temperature: float = 1.0) -> Tensor:
        """The log-probability of each of the tree's targets."""
        recomputed = math.ceil(self._recomputed(tree) * len(self._layers))
        if recomputed and not self.network.is_activation_checkpointing:
            self.network.activation_checkpointing_enable()
        # A layer checkpoints itself only in training mode. Its parts stay out of it, and so add no noise.
        for module in self._modules:
            if module.training:
                module.training = False
        for layer in self._layers[:recomputed]:
            layer.training = True
        return self._forward(self.network, partial(self._logprobs, self.network, tree, temperature))

    def gradient(self, trees: Sequence[Tree], backward: Callable[["Policy", Tree], T]) -> list[T]:
        """Call `backward` for each tree: one pass forward and back, which may run in another process."""
        found, patience = [], _FIRST_TURN_SECONDS
        for tree in trees:
            with self.model.between_replies(patience) if self._takes_turns else nullcontext():
                started = time.monotonic()
                with self.model.cores.shared():
                    found.append(backward(self, tree))
                patience = time.monotonic() - started
        return found

    def clear_gradient(self) -> None:
        self.network.zero_grad()

    def step(self, optimiser: torch.optim.Optimizer) -> float:
        """Clip the gradient, follow it and clear it. Returns its norm."""
        norm = float(torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0))
        with self.model.updating() if self._takes_turns else nullcontext():
            optimiser.step()
        optimiser.zero_grad()
        return norm

    @contextmanager
    def learning(self, *, sampling: bool = False) -> Iterator[None]:
        """Around a round's updates, after which whoever samples has the new weights.

        With `sampling`, requests are answered between trees. A GPU has no room for the sampler's cache then.
        """
        self._takes_turns = sampling and self.network.device.type == "cpu" and self.processes == 1
        with (
            nullcontext() if self._takes_turns else self.model.updating(),
            (self.server_sleeps or nullcontext)(),
        ):
            yield
            self.network.eval()
        self._takes_turns = False
        if self.publish:
            self.publish()

    def fix_reference(self) -> None:
        """Make the present weights the reference of the KL term. With LoRA they are there already."""
        if self.lora is None:
            self._reference = copy.deepcopy(self.network).requires_grad_(False).eval()

    @torch.no_grad()
    def reference_logprobs(self, tree: Tree, temperature: float) -> Tensor:
        network = self._reference or self.network
        with nullcontext() if self.lora is None else self.lora.disable_adapter():
            return self._forward(network, partial(self._logprobs, network, tree, temperature))

    def parameters(self) -> list[torch.nn.Parameter]:
        return [each for each in self.network.parameters() if each.requires_grad]

    def optimiser(self) -> torch.optim.Optimizer:
        """Every built-in trainer's, SFT's too. The trainer sets its rate.

        Only the rate is sent on to other ranks, so anything else is to be set here.
        """
        return torch.optim.AdamW(self.parameters(), betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each trained weight, whole, under its name in `network`. Read it to the end."""
        return ((name, each.detach()) for name, each in self.network.named_parameters() if each.requires_grad)

    def set_weights(self, weights: Sequence[Tensor]) -> None:
        with self.model.updating(), torch.no_grad():
            for parameter, each in zip(self.parameters(), weights, strict=True):
                parameter.copy_(each.view(parameter.shape))

    @property
    def is_whole(self) -> bool:
        """Whether `network` has all of the weights, unrounded."""
        return not (self.settings.qlora or self._rounded)

    def _recomputed(self, tree: Tree) -> float:
        """The share of layers whose activations do not fit the budget."""
        kept = min(self.budget.most, tree.kept_tokens or self.budget.most)
        if len(tree.trie) <= kept or not self.network.supports_gradient_checkpointing:
            return 0.0
        return budget.recomputed_share(len(tree.trie), kept)

    def _logprobs(self, network: Any, tree: Tree, temperature: float) -> Tensor:
        device = network.device
        tensor = partial(torch.tensor, dtype=torch.long, device=device)
        # Targets share a row of logits where they follow one node under one mask.
        sources = list(zip(tree.sources, self._masks(tree), strict=True))
        rows = {source: row for row, source in enumerate(dict.fromkeys(sources))}
        nodes, masks = tensor([node for node, _ in rows]), [mask for _, mask in rows]
        targets = Targets(tensor([rows[each] for each in sources]), tensor(tree.targets), masks, temperature)
        inputs = {"input_ids": tensor([tree.trie.tokens]), "use_cache": False, **self._layout(tree)}
        self.tokens_computed += len(tree.trie)
        with nullcontext() if self._dtype == torch.float32 else torch.autocast(device.type, self._dtype):
            if self._plain_head:
                hidden, head = network.base_model(**inputs)[0][0, nodes], network.get_output_embeddings()
                trained = self.network.get_output_embeddings().parameters()
                frozen = not any(each.requires_grad for each in trained)
                return chunked_logprobs(hidden, head, targets, frozen=frozen)
            if self._keeps_logits:
                return targets.pick(network(**inputs, logits_to_keep=nodes).logits.squeeze(0))
            return targets.pick(network(**inputs).logits[0, nodes])

    def _layout(self, tree: Tree) -> dict[str, Any]:
        if self.model.cannot_branch:
            return {}
        device = self.network.device
        layout = TreeLayout(tree.spans, device, self.kernel)
        return {"position_ids": torch.tensor([tree.trie.depths], device=device), "tree": layout}

    def _masks(self, tree: Tree) -> Iterator[bytes | None]:
        for each in tree.examples:
            if grammar := each.sampled_in and self.model.chat.grammar(each.sampled_in, each.prompt):
                yield from self.model.constraints.masks(grammar, each.completion)
            else:
                yield from [None] * len(each.completion)

    def _forward(self, network: Any, work: Callable[[], T]) -> T:
        """All passes of a network go through here, so that DDP and FSDP can see them."""
        return work()

    def _control_token_rows(self) -> dict[int, Tensor]:
        if not isinstance(self.settings, SFTSettings | DAggerSettings):
            return {}  # GRPO only strengthens what a model writes already
        rows = distinct_rows(self.model, self._layout)
        if rows and self._leads:
            names = ", ".join(self.model.tokenizer.convert_ids_to_tokens(list(rows)))
            note(f"This model has never learnt to write {names}, and is made ready to.")
        return rows

    def _make_trainable(self) -> None:
        torch.manual_seed(self.settings.seed)
        with self.model.updating():
            set_rows(self.network, self.new_rows)
            if self.settings.lora_rank:
                self.lora = add_lora(self.network, self.settings)
            else:
                self.network.requires_grad_(True)
        _switch_off_dropout(self.network)

    def _distribute(self) -> None:
        """Where several processes train, spread the network over them."""

    def _choose_kernels(self) -> None:
        """On CUDA, `deterministic` turns on torch's deterministic algorithms for the whole process."""
        deterministic = self.settings.deterministic
        Cores.adapting = not deterministic
        if deterministic and self.network.device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if not self.model.cannot_branch:
            self.kernel = best_kernel(self.network, self._dtype, cudnn=not deterministic)
            if not deterministic and self.settings.parallel != "fsdp":
                use_delta_kernels(self.network, self._dtype)

    @property
    def _lacks_reference(self) -> bool:
        """Whether the KL term needs a copy of the network, which is yet to be made."""
        has_kl = isinstance(self.settings, GRPOSettings) and self.settings.beta > 0
        return has_kl and self.lora is None and self._reference is None

    def _tree_budget(self) -> budget.TreeBudget:
        activations, device = self._measure(), self.network.device
        on_gpu, networks = device.type == "cuda", filter(None, (self.network, self._reference))
        memory = budget.Memory(
            on_gpu,
            total=torch.cuda.mem_get_info(device)[1] if on_gpu else 0,
            free=free_bytes(device),
            weights=sum(_local(each).nbytes for network in networks for each in network.parameters()),
            trained=sum(_local(each).nbytes for each in self.parameters()),
        )
        return budget.tree_budget(self.settings, memory, activations, reference_to_copy=self._lacks_reference)

    def _measure(self) -> budget.Activations:
        """From the tensors that two short passes save for their gradients."""
        found, storages = [], dict[int, torch.UntypedStorage]()

        def note_storage(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            storages[id(storage)] = storage
            return tensor.detach()

        for length in budget.PROBE_LENGTHS:
            with torch.autograd.graph.saved_tensors_hooks(note_storage, lambda tensor: tensor):
                tree = Tree([Example([1], [2] * length)])
                logprobs = self._forward(self.network, partial(self._logprobs, self.network, tree, 1.0))
            for weight in self.network.parameters():
                storages.pop(id(_local(weight).untyped_storage()), None)
            found.append(sum(each.nbytes() for each in storages.values()))
            storages.clear()
            if self.processes > 1:  # DDP and FSDP expect it
                logprobs.sum().backward()
                self.network.zero_grad()
        self.tokens_computed = 0
        each = budget.bytes_per_token(*found)
        fixed = max(found[0] - each * budget.PROBE_LENGTHS[0], 0)
        return budget.Activations(
            fixed, each, len(self._layers), self._plain_head and not self.model.cannot_branch
        )


def per_token(tree: Tree, field: str, like: Tensor) -> Tensor:
    """A field of the examples, for each target. A single number holds for all of its example's targets."""
    each = (np.broadcast_to(getattr(example, field), len(example.completion)) for example in tree.examples)
    return like.new_tensor(np.concatenate([*each]).tolist())


def check_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise TracegymError("The loss is no longer finite. Lower --learning-rate.")


def _local(weight: Tensor) -> Tensor:
    """The part of it that this process has."""
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _switch_off_dropout(network: torch.nn.Module) -> None:
    """Some layers apply dropout themselves, and would do so whenever they are checkpointed."""
    for module in network.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and "dropout" in name:
                setattr(module, name, 0.0)
