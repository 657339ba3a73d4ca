"""A policy that every rank holds. Rank 0 uses it like any other, and the rest repeat its calls."""

import copy
import gc
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

from tracegym.core.errors import describe
from tracegym.core.settings import TrainSettings
from tracegym.engine.resources import release_resources
from tracegym.engine.sampler.model import HFModel
from tracegym.trainers import shards
from tracegym.trainers.network.loading import Types, load_model, types_for, within_memory
from tracegym.trainers.parallel.ranks import Ranks
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import Example, Tree, pack

T = TypeVar("T")
#: Every rank must join every exchange, so one that has run out of trees computes this. It has no gradient.
_FILLER = Tree([Example([1, 2], [3], weight=0.0, old_logprobs=[0.0])])


class _Root(nn.Module):
    """DDP and FSDP act on a module's `forward`, and a policy calls the network's parts one by one."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


def replicated(network: Any) -> Any:
    # DDP would wait for the gradient of a vision tower, which text never passes through.
    multimodal = network.config.get_text_config() is not network.config
    return DistributedDataParallel(
        _Root(network), gradient_as_bucket_view=True, find_unused_parameters=multimodal
    )


def sharded(network: nn.Module, ranks: Ranks, dtype: torch.dtype) -> Any:
    """Layers go to the GPU one at a time, so the whole network is never there."""
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    # Weights are gathered in the type of the products. Left to autocast, a whole copy of each would
    # stay on every GPU until the backward pass.
    types = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in [each for each in network.modules() if isinstance(each, GradientCheckpointingLayer)]:
        fully_shard(layer, mesh=mesh, mp_policy=types)
    return fully_shard(_Root(network), mesh=mesh, mp_policy=types, reshard_after_forward=True)


def balanced(trees: Sequence[Tree], ranks: int) -> list[list[int]]:
    """The places of each rank's trees. The largest is dealt first, to the rank that has fewest tokens."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for place in sorted(range(len(trees)), key=lambda at: -len(trees[at].trie)):
        rank = loads.index(min(loads))
        shares[rank].append(place)
        loads[rank] += len(trees[place].trie)
    return shares


def heaviest(trees: Sequence[Tree], ranks: int) -> int:
    """The tokens of the busiest rank."""
    return max(sum(len(trees[at].trie) for at in share) for share in balanced(trees, ranks))


def cut(tree: Tree, parts: int) -> list[Tree]:
    """Into about that many. Each computes the trunk again, so only the branches are divided."""
    if parts == 1:
        return [tree]
    trunk = max(len(path) for path, _ in tree.spans)
    pieces = pack(tree.examples, trunk + math.ceil((len(tree.trie) - trunk) / parts))
    for each in pieces:
        each.kept_tokens = tree.kept_tokens
    return pieces


class DistributedPolicy(Policy):
    """A method that all ranks must join begins with `_on_all`, which makes the others call it too."""

    def __init__(self, model: HFModel, settings: TrainSettings, dtype: torch.dtype, ranks: Ranks) -> None:
        self._ranks, self.processes, self._leads = ranks, ranks.size, not ranks.rank
        self._sharded = settings.parallel == "fsdp"
        self._roots: dict[Any, Any] = {}
        self._optimiser: Any = None
        super().__init__(model, settings, dtype)

    @classmethod
    @within_memory()
    def load_on(cls, ranks: Ranks, name: str, settings: TrainSettings, types: Types | None = None) -> Self:
        types = types or types_for(settings, ranks.device)
        if not ranks.rank:
            ranks.order("load", name, settings, types)
        device = torch.device("cpu") if settings.parallel == "fsdp" else ranks.device
        return cls(load_model(name, settings, device, types), settings, types.compute, ranks)

    def _distribute(self) -> None:
        if not self._sharded:
            self._roots[self.network] = replicated(self.network)
            return
        if self._lacks_reference:  # once sharded, it cannot be copied
            self._reference = copy.deepcopy(self.network).requires_grad_(False)
        for network in filter(None, (self.network, self._reference)):
            self._roots[network] = sharded(network, self._ranks, self._dtype)

    def _forward(self, network: Any, work: Callable[[], T]) -> T:
        found: T = self._roots[network](work) if self._sharded or torch.is_grad_enabled() else work()
        return found

    def _on_all(self, method: str, *arguments: Any) -> None:
        if not self._ranks.rank:
            self._ranks.order(method, *arguments)

    def optimiser(self) -> torch.optim.Optimizer:
        self._on_all("optimiser")
        self._optimiser = made = super().optimiser()
        return made

    def fix_reference(self) -> None:
        self._on_all("fix_reference")
        if not self._sharded:
            super().fix_reference()

    def pack(self, examples: Sequence[Example]) -> list[Tree]:
        """With few trees some ranks would idle. The large ones are cut, if the busiest rank gains by it."""
        whole = super().pack(examples)
        share = sum(len(tree.trie) for tree in whole) / self.processes
        finer = [part for tree in whole for part in cut(tree, math.ceil(len(tree.trie) / share))]
        return min(whole, finer, key=partial(heaviest, ranks=self.processes))

    def gradient(self, trees: Sequence[Tree], backward: Callable[[Policy, Tree], T]) -> list[T]:
        places = balanced(trees, self.processes)
        most = max(map(len, places))
        self._on_all("_gradient_of_share", backward, most)
        found = self._gradient_of_share(backward, most, [[trees[at] for at in share] for share in places])
        results = dict(zip(chain(*places), chain(*found), strict=True))
        return [results[at] for at in range(len(trees))]

    def _gradient_of_share(
        self, backward: Callable[[Policy, Tree], T], most: int, shares: list[list[Tree]] | None = None
    ) -> list[list[T]]:
        trees = self._ranks.scatter(shares)
        # FSDP exchanges weights in each pass, and DDP gradients in the last.
        passes = [*trees, *[_FILLER] * ((most if self._sharded else 1) - len(trees))]
        results = []
        for count, tree in enumerate(passes, 1):
            quiet = not self._sharded and count < len(passes)
            with self._roots[self.network].no_sync() if quiet else nullcontext():
                results.append(backward(self, tree))
        for each in self.parameters():  # both take the mean over ranks, and the loss is a sum
            if each.grad is not None:
                each.grad *= self.processes
        return self._ranks.gather(results[: len(trees)])

    def clear_gradient(self) -> None:
        self._on_all("clear_gradient")
        super().clear_gradient()

    def step(self, optimiser: torch.optim.Optimizer) -> float:
        self._on_all("_step_at", optimiser.param_groups[0]["lr"])
        return super().step(optimiser)

    def _step_at(self, rate: float) -> None:
        self._optimiser.param_groups[0]["lr"] = rate
        super().step(self._optimiser)

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        if self._sharded:
            self._on_all("_give_weights")
        for name, each in super().named_weights():
            yield name, each.full_tensor() if isinstance(each, DTensor) else each
        if self._sharded:  # an aborted NCCL exchange returns as if it had worked; this one would fail
            self._ranks.gather(None)

    def _give_weights(self) -> None:
        deque(self.named_weights(), 0)

    @torch.no_grad()
    def set_weights(self, weights: Sequence[Tensor]) -> None:
        parameters = self.parameters()
        if not self._ranks.rank:  # a wrong shape must be found before the others wait for it
            weights = [each.view(own.shape) for own, each in zip(parameters, weights, strict=True)]
        self._on_all("set_weights", [])
        with self.model.updating():
            for place, own in enumerate(parameters):
                whole = torch.empty(own.shape, dtype=own.dtype, device=own.device)
                dist.broadcast(whole if self._ranks.rank else whole.copy_(weights[place]), src=0)
                if isinstance(own, DTensor):
                    whole = distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None)
                own.copy_(whole)

    def save_shards(self, folder: Path) -> None:
        self._on_all("save_shards", folder.absolute())
        shards.save(self.network, self._optimiser, folder, self._ranks.control)

    def load_shards(self, folder: Path) -> None:
        self._on_all("load_shards", folder.absolute())
        with self.model.updating():
            shards.load(self.network, self._optimiser, folder, self._ranks.control)

    @property
    def is_whole(self) -> bool:
        return super().is_whole and not self._sharded


def follow(ranks: Ranks) -> Any:
    """Do as rank 0 says until it has a result, and return that."""
    policy = None
    while True:
        try:
            method, *arguments = ranks.order()
        except RuntimeError:  # rank 0 has ended, and has said why
            sys.exit(1)
        try:
            if method == "return":
                return arguments[0]
            if method in ("load", "drop"):
                policy = None
                gc.collect()  # hooks tie a network into cycles
                release_resources()
                policy = DistributedPolicy.load_on(ranks, *arguments) if arguments else None
            else:
                getattr(policy, method)(*arguments)
        except shards.Damaged:  # every rank is told, and rank 0 reports it
            continue
        except KeyboardInterrupt:  # rank 0's, which the shards have passed on
            sys.exit(1)
        except Exception as error:  # noqa: BLE001 - the model's code; out of memory, for one
            sys.exit(f"Training process {ranks.rank} failed: {describe(error)}")
