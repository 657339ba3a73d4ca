"""Lets a base model learn to write the control tokens that it never saw, such as its end of turn.

Pretraining leaves all unseen tokens with nearly one row in the output layer. No hidden state can then
prefer one of them to the rest, and LoRA changes only hidden states. So each that is needed is moved apart.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracegym.engine.sampler.model import HFModel
from tracegym.trainers.trees import Example, Tree

#: Gives the network's arguments that lay a tree out.
_Layout = Callable[[Tree], dict[str, Any]]
#: A row that is this near to another, as a share of the usual row's distance from the mean, is its twin.
#: SmolLM2-135M's end of turn is at 0.02, and its instruct model's at 0.2.
_TWIN = 0.1
_ROWS_AT_ONCE = 4096


@torch.no_grad()
def distinct_rows(model: HFModel, layout: _Layout) -> dict[int, Tensor]:
    """A new output row for each such token: its own, plus a step in a random direction."""
    weight = model.network.get_output_embeddings().weight
    sample = weight[:: max(len(weight) // _ROWS_AT_ONCE, 1)].float()
    mean = sample.mean(0, keepdim=True)
    radius = (sample - mean).norm(dim=1).median()
    examples, rows = model.chat.known_examples(), {}
    for token in sorted(
        {id for _, reply in examples for id in reply} & {*model.tokenizer.added_tokens_decoder}
    ):
        row = weight[token].float()
        # The mean counts as a row: a token that was added later starts there, and can never be the likeliest.
        distances = torch.cat(
            [(part.float() - row).norm(dim=1) for part in (*weight.split(_ROWS_AT_ONCE), mean)]
        )
        twins = distances < _TWIN * radius  # itself among them
        prefers = partial(_prefers, model.network, layout, token, twins)
        if twins.sum() > 1 and not any(prefers(*each) for each in examples):
            direction = torch.randn(len(row), generator=torch.Generator().manual_seed(token)).to(row)
            rows[token] = (row + radius * direction / direction.norm()).to("cpu", weight.dtype)
    return rows


def _prefers(
    network: Any, layout: _Layout, token: int, twins: Tensor, prompt: list[int], reply: list[int]
) -> bool:
    """Whether it tells the token from its twins anyway. Chat tuning may move a row only a little."""
    if token not in reply:
        return False
    tree = Tree([Example(prompt, reply[: reply.index(token) + 1])])
    ids = torch.tensor([tree.trie.tokens], device=network.device)
    logits = network(input_ids=ids, use_cache=False, **layout(tree)).logits[0, -1].float()
    rivals = torch.cat([logits, logits.mean(0, keepdim=True)])[twins]
    return bool((logits[token] - rivals.logsumexp(0)).exp() > 0.9)


@torch.no_grad()
def set_rows(network: Any, rows: Mapping[int, Tensor]) -> None:
    for token, row in rows.items():
        network.get_output_embeddings().weight[token].copy_(row)
