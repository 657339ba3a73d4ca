"""Answers requests with a Hugging Face network."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from tracegym.core.errors import InputError
from tracegym.core.trajectory import Request, Step
from tracegym.engine.dimensions import Recurrence, heads_of, layer_config
from tracegym.engine.linear import use_fast_linears
from tracegym.engine.norms import use_fast_norms
from tracegym.engine.resources import free_bytes
from tracegym.engine.sampler.capacity import Capacity, capacity_for
from tracegym.engine.sampler.drafting import Drafter
from tracegym.engine.sampler.folding import for_sampling
from tracegym.engine.sampler.generation import Generation, SamplingRule
from tracegym.engine.sampler.padded_decoder import PaddedDecoder
from tracegym.engine.sampler.scheduler import Decoder, Scheduler
from tracegym.engine.sampler.tree_decoder import TreeDecoder
from tracegym.engine.tokens import Sampled, TokenModel, grammar_failure, resolve_sampling
from tracegym.engine.tree.branching import best_kernel, use_trees
from tracegym.engine.tree.cache import PrefixCache
from tracegym.engine.tree.delta import delta_layers


class HFModel(TokenModel):
    """Takes over the network, which trainers update in place inside `updating`.

    On CPU, an fp32 network's layers multiply in `cpu_dtype`. It refuses sampling penalties, and holds a
    model with LongRoPE, such as Phi-3.5, to its original context. On CUDA, a network that cannot branch
    turns cuDNN's attention off for the whole process.
    """

    #: There is no server to lose, so a reply that outlasts an episode is the policy's doing.
    in_process = True

    def __init__(
        self,
        network: Any,
        tokenizer: Any,
        name: str,
        *,
        cache_tokens: int | None = None,
        drafting: bool = True,
        cpu_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(name, tokenizer, network.config)
        self.network = network.eval()
        #: Why this architecture needs one sequence a row, or None when it can run a tree.
        self.cannot_branch = use_trees(network)
        if self.cannot_branch and torch.cuda.is_available():
            # Nearly every pass has a new shape, and cuDNN would build and keep a graph for each.
            torch.backends.cuda.enable_cudnn_sdp(False)
        use_fast_linears(network)
        use_fast_norms(network)
        self._cache_tokens = cache_tokens
        self._cpu_dtype = torch.float32 if self.cannot_branch else cpu_dtype
        self._drafter = Drafter() if drafting else None
        self._scheduler = Scheduler(self._decoder, on_cpu=network.device.type == "cpu")
        self.cores = self._scheduler.cores

    @property
    def tokens_computed(self) -> int:
        """How many tokens the sampler has put through the network."""
        return self._scheduler.tokens_computed

    @property
    def policy_version(self) -> int:
        return self._scheduler.policy_version

    @property
    def busy_seconds(self) -> float:
        return self._scheduler.busy_seconds

    def held_seconds(self) -> float:
        """For how long, in all, `updating` and `between_replies` have kept it from sampling."""
        return self._scheduler.held_seconds()

    def between_replies(self, patience: float) -> AbstractContextManager[None]:
        """Use the network inside this block, once all requests are answered or `patience` seconds are up."""
        self._scheduler.wait_until_idle(patience)
        return self._scheduler.held()

    def updating(self) -> AbstractContextManager[None]:
        """Change the weights inside this block. Sampling waits, then starts from an empty cache."""
        return self._scheduler.paused()

    def forget(self) -> None:
        """Drop the cache and the drafts. What they hold moves the last bits of later logits."""
        with self.updating():
            self._drafter = self._drafter and Drafter()

    async def complete(self, request: Request) -> Step:
        started = time.time()
        _refuse_unsupported(request)
        sampling = resolve_sampling(request, self.network.generation_config)
        prompt, room = self._prompt(request)
        grammar, stops = self.chat.grammar(request, prompt), sampling.stop
        generation = Generation(
            prompt,
            room,
            lambda ids: (
                ids[-1] in self.chat.stop_ids or (bool(stops) and self.chat.has_stop(prompt, ids, stops))
            ),
            SamplingRule(
                sampling.temperature or 0.0, sampling.top_k, sampling.top_p, request.top_logprobs or 0
            ),
            random.Random(sampling.seed),
            matcher=self.constraints.matcher(grammar) if grammar else None,
        )
        if listen := self._listener(request, prompt):
            await self._follow(generation, listen)
        else:
            self._scheduler.submit(generation)
        await asyncio.wrap_future(generation.done)
        if generation.matcher and generation.finish_reason == "error":
            raise grammar_failure(generation.matcher)
        return self._step(
            request,
            sampling,
            prompt,
            Sampled(generation.completion, generation.logprobs, generation.alternatives),
            cut_off=generation.finish_reason == "length",
            version=generation.policy_version,
            started=started,
        )

    async def _follow(self, generation: Generation, listen: Callable[[list[int]], None]) -> None:
        """The listener runs in the caller's task, so one that is slow or raises holds up no other reply."""
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(news.set)

        generation.on_pass = wake
        self._scheduler.submit(generation)
        try:
            while True:
                await news.wait()
                news.clear()
                ended = generation.done.done()
                listen(generation.completion)
                if ended:
                    return
        finally:
            generation.done.cancel()

    def _decoder(self) -> Decoder:
        network = for_sampling(self.network, self._cpu_dtype)
        capacity = self._capacity()
        if self.cannot_branch:
            return PaddedDecoder(network, capacity.tokens)
        cache = PrefixCache(capacity.tokens, capacity.slots, capacity.most_tokens)
        kernel = best_kernel(network, network.dtype, cudnn=False)
        return TreeDecoder(network, cache, self._drafter, kernel)

    def _capacity(self) -> Capacity:
        device = self.network.device
        state = 0 if self.cannot_branch else sum(map(_state_bytes, delta_layers(self.network)))
        found = capacity_for(
            free_bytes(device), _token_bytes(self.network), state, on_gpu=device.type == "cuda"
        )
        return Capacity(self._cache_tokens, self._cache_tokens, found.slots) if self._cache_tokens else found


def _token_bytes(network: Any) -> int:
    """Of a token's keys and values in all attention layers."""
    config = network.config.get_text_config()
    count = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [None] * count
    layers = [heads_of(layer_config(config, at)) for at in range(count) if kinds[at] != "linear_attention"]
    return int(2 * sum(heads.keys * heads.size for heads in layers) * network.dtype.itemsize)


def _state_bytes(layer: Any) -> int:
    kernel = layer.conv1d.kernel_size[0]
    return Recurrence(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, layer.conv_dim, kernel).state(4)


def _refuse_unsupported(request: Request) -> None:
    sampling = request.sampling
    unsupported = {
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "a negative top_k": (sampling.top_k or 0) < 0,
        "max_tokens below 1": sampling.max_tokens is not None and sampling.max_tokens < 1,
    }
    for what, asked in unsupported.items():
        if asked:
            raise InputError(f"The hf: backend cannot honour {what}. Leave it out of the request.")
