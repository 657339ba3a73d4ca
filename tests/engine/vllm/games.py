"""A model and a benchmark on which one step of GRPO has something to learn."""

import asyncio

import torch

from tests import tiny
from tracegym import Benchmark, Environment, Message, Request, Sampling, Task, ToolCall
from tracegym.trainers.trees import Example, Tree

QUICK = {"tasks_per_step": 2, "rollouts": 4, "max_tokens": 24, "max_turns": 1, "precision": "fp32"}
HELLO = [Message(role="user", content="Hello")]
YES_OR_NO = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}


def gap(policy, model, messages=HELLO, **fields):
    """The version that answers, and how far its log-probabilities are from the trainer's."""
    request = Request(messages=messages, sampling=Sampling(temperature=1.3, max_tokens=12), **fields)
    step = asyncio.run(model.complete(request))
    example = Example(step.tokens.prompt, step.tokens.completion, sampled_in=step)
    ours = policy.logprobs(Tree([example]), 1.3).detach().cpu()
    return step.policy_version, (ours - torch.tensor(step.tokens.logprobs)).abs().max().item()


def terse(folder, architecture="llama", **overrides):
    """Saves a tiny model that ends its turn after a few tokens. vLLM has no kernel for narrower heads."""
    sizes = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "initializer_range": 0.05}
    network, tokenizer = tiny.network(architecture, tie_word_embeddings=False, **sizes | overrides)
    with torch.no_grad():
        network.get_input_embeddings().weight[:, 0] = 1.0
        network.get_output_embeddings().weight[tokenizer.eos_token_id, 0] = 1.5
    for part in (network, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


class Even(Benchmark):
    """Any answer of an even length is right."""

    system_prompt = "Go."

    def tasks(self, split, seed):
        return (Task(id=f"{split}-{n}", prompt=f"Say {split} {n}.", split=split) for n in range(8))

    def open(self, task):
        return Environment()

    def verify(self, task, environment, answer):
        return len(answer) % 2 == 0

    def expert(self, task):
        yield from list[ToolCall]()
        return "ok"
