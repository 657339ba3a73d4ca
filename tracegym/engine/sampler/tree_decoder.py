"""Advances many replies in one forward pass over their prefix tree."""

from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

import numpy as np
import torch

from tracegym.engine.sampler.capacity import least_tokens
from tracegym.engine.sampler.drafting import Drafter, recent_text
from tracegym.engine.sampler.generation import Generation, sample
from tracegym.engine.tree.attention import Kernel, TreeLayout
from tracegym.engine.tree.cache import CacheView, PrefixCache
from tracegym.engine.tree.spans import Span
from tracegym.engine.tree.trie import ROOT, Trie

#: Bounds on one pass, which keep its activations and logits small.
MAX_TOKENS = {"cpu": 1024, "gpu": 4096}
MAX_LOGITS = 384
_MAX_DRAFT = 24
#: Long conversations cost most to compute again, so the cache makes room for this many before it loses one.
_LONG_ONES = 12


class _Reply:
    """A generation's place in the cache. A step looks only at its new tokens, however long the context."""

    def __init__(self, generation: Generation) -> None:
        self.generation, self.tokens = generation, generation.tokens
        self.text = recent_text(self.tokens)
        self.path = np.empty(len(generation.prompt) + generation.max_tokens, np.int32)
        self._nodes = self.path.data  # for single numbers, which numpy is slow with
        #: How many tokens have their nodes in `path`.
        self.placed = 0
        #: Replies that are sorted by this lie beside those with which they share most.
        self.order = np.array(generation.prompt, np.int32).tobytes(), generation.completion
        #: The lengths at which later requests may branch off, so that a recurrent state is worth keeping.
        self.forks: list[int] = []

    def node_before(self, depth: int) -> int:
        return self._nodes[depth - 1] if depth else ROOT

    def place(self, nodes: list[int]) -> None:
        for node in nodes:
            self._nodes[self.placed] = node
            self.placed += 1

    def catch_up(self, trie: Trie) -> None:
        """Follow what is cached, short of the last token: logits are not kept, so that is computed again."""
        new = self.generation.completion[len(self.tokens) - len(self.generation.prompt) :]
        self.tokens += new
        self.text = recent_text(new, self.text)
        self.placed = min(self.placed, len(self.tokens) - 1)
        if behind := self.tokens[self.placed : -1]:
            self.place(trie.match(behind, self.node_before(self.placed)))
        self.forks = self.forks or [self.placed, len(self.generation.prompt) - 1]


@dataclass
class _Pass:
    #: The nodes to compute, and the spans that they make.
    nodes: set[int] = field(default_factory=set)
    spans: list[tuple[_Reply, Span]] = field(default_factory=list)
    #: For each reply that reaches its end: the nodes of its last token and of the guesses after that.
    ends: dict[_Reply, list[int]] = field(default_factory=dict)
    wanted: set[int] = field(default_factory=set)
    #: The nodes whose recurrent states are read, left behind, and of no more use.
    read: set[int] = field(default_factory=set)
    forks: list[int] = field(default_factory=list)
    tips: list[int] = field(default_factory=list)
    spent: set[int] = field(default_factory=set)


class TreeDecoder:
    """Tokens that replies have in common are computed once, and kept for later turns."""

    def __init__(
        self, network: Any, cache: PrefixCache, drafter: Drafter | None, kernel: Kernel = "blocks"
    ) -> None:
        """The cache grows up to its `most` for conversations that outgrow it."""
        self._network, self._device, self._kernel = network, network.device, kernel
        # A recurrent state cannot go back to before a wrong guess.
        self._drafter = None if cache.slots else drafter
        self._cache, self._capacity = cache, cache.capacity
        self._max_tokens = MAX_TOKENS["gpu" if self._device.type == "cuda" else "cpu"]
        self._replies: dict[Generation, _Reply] = {}
        #: Whether the cache has overflowed at its present size.
        self._evicted = False

    def advance(self, waiting: list[Generation]) -> int:
        """One forward pass, for as many of the oldest replies as there is room for."""
        replies, plan = self._admitted(waiting), _Pass()
        # A few replies leave the processor waiting for memory, so a wrong guess is nearly free.
        least = 0.6 if len(replies) > 8 else 0.25
        for reply in replies:
            if len(plan.nodes) < self._max_tokens and len(plan.wanted) < MAX_LOGITS:
                self._plan(reply, plan, least)
        logits, rows = self._forward(plan), dict(zip(plan.wanted, count()))
        following = [(reply.generation, nodes) for reply, nodes in plan.ends.items()]
        tokens = self._cache.trie.tokens
        while following:
            sample(logits, [(generation, rows[nodes[0]]) for generation, nodes in following])
            following = [
                (generation, nodes[1:])
                for generation, nodes in following
                if nodes[1:] and generation.active and generation.completion[-1] == tokens[nodes[1]]
            ]
        for generation in (reply.generation for reply in plan.ends if reply.generation.finish_reason):
            self._cache.recent.append(generation.tokens)
            if self._drafter:
                self._drafter.learn(generation.prompt, generation.completion)
        return len(plan.nodes)

    def _plan(self, reply: _Reply, plan: _Pass, least: float) -> None:
        cache, generation = self._cache, reply.generation
        reply.catch_up(cache.trie)
        if cache.slots:
            self._resume(reply, plan)
        # A long prompt goes in over several passes.
        start, known = reply.placed, len(reply.tokens)
        tokens = reply.tokens[start : start + self._max_tokens - len(plan.nodes)]
        real = start + len(tokens)
        if real == known and self._drafter:
            left = generation.max_tokens - len(generation.completion) - 1
            tokens += self._drafter.draft(reply.text, min(_MAX_DRAFT, left), least)
        reply.place(nodes := cache.trie.insert(tokens, reply.node_before(start)))
        reply.placed, end = real, start
        for planned, alike in groupby(nodes, plan.nodes.__contains__):
            end += len(stretch := list(alike))
            if not planned:
                plan.spans.append((reply, Span(reply.path[:end], len(stretch))))
                plan.nodes.update(stretch)
        if real == known:
            plan.ends[reply] = nodes[known - 1 - start :]
            plan.wanted.update(plan.ends[reply])
        if cache.slots:
            plan.forks += [reply.node_before(length) for length in reply.forks if start < length <= real]
            plan.tips.append(nodes[-1])

    def _resume(self, reply: _Reply, plan: _Pass) -> None:
        """Go back to the last node whose recurrent state is at hand."""
        states = self._cache.states
        while (node := reply.node_before(reply.placed)) != ROOT and node not in plan.nodes:
            if node in states:
                plan.read.add(node)
                states.move_to_end(node)
                if reply.placed > max(reply.forks):
                    plan.spent.add(node)
                return
            reply.placed -= 1

    def _forward(self, plan: _Pass) -> Any:
        spans = [span for _, span in sorted(plan.spans, key=lambda pair: pair[0].order)]
        trie, nodes = self._cache.trie, [node for path, length in spans for node in path.data[-length:]]
        rows = dict(zip(nodes, count()))
        numbers = [*nodes, *(each[node] for each in (trie.tokens, trie.depths) for node in nodes)]
        numbers += [rows[node] for node in plan.wanted]
        places, ids, depths, wanted = (
            torch.from_numpy(np.array(numbers, np.int64))
            .to(self._device)
            .tensor_split([len(nodes), 2 * len(nodes), 3 * len(nodes)])
        )
        writer = CacheView.of(
            self._cache, places, plan.read, [*dict.fromkeys(plan.forks + plan.tips)], plan.spent
        )
        layout = TreeLayout(spans, self._device, self._kernel, writer)
        given = {"input_ids": ids[None], "position_ids": depths[None], "logits_to_keep": wanted}
        return self._network(**given, use_cache=False, tree=layout).logits[0]

    def _admitted(self, waiting: list[Generation]) -> list[_Reply]:
        cache, known = self._cache, self._replies
        # Each needs a slot for its own recurrent state, and would lose it to the others' forks.
        waiting = waiting[: max(cache.slots // 2, 1)] if cache.slots else waiting
        new = (each.prompt for each in waiting if each not in known)
        if self._evicted and self._capacity < cache.most and any(map(cache.lost, new)):
            # Otherwise each turn of a long conversation would compute its whole history again.
            self._capacity, self._evicted = min(cache.most, 2 * self._capacity), False
        longest = max(len(generation.prompt) for generation in waiting)
        self._capacity = max(self._capacity, min(cache.most, _LONG_ONES * longest))
        cache.capacity = max(self._capacity, least_tokens(longest, self._max_tokens))
        if len(cache.trie) + min(self._max_tokens, cache.capacity // 4) > cache.capacity:
            waiting, known = self._fitting(waiting), {}
            cache.evict([generation.tokens for generation in waiting])
            self._evicted = True
        self._replies = {each: known.get(each) or _Reply(each) for each in waiting}
        return list(self._replies.values())

    def _fitting(self, waiting: list[Generation]) -> list[Generation]:
        """The oldest replies that leave a quarter of the cache free, and always the first."""
        together = Trie()
        for taken, generation in enumerate(waiting):
            together.insert(generation.tokens)
            if taken and len(together) > self._cache.capacity * 3 // 4:
                return waiting[:taken]
        return waiting
