"""Tiny, randomly initialised networks of real architectures."""

import asyncio

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.core.chat.families import new_tokenizer
from tracegym import Benchmark, Environment, Request, Sampling, Task, ToolCall
from tracegym.engine.sampler.model import HFModel

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]

_RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_PER_LAYER = {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
}
ARCHITECTURES = {
    "llama": ("llama", "smollm2", {"attention_dropout": 0.5, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", "qwen2_5", {}),
    "phi3": ("phi3", "phi3", {}),
    "qwen3": ("qwen3", "qwen3", {}),
    "sliding": ("mistral", "smollm2", {"sliding_window": 7}),
    # It clips its queries, keys and values in place.
    "olmo": ("olmo", "smollm2", {"clip_qkv": 1.0}),
    "gpt2": ("gpt2", "none", {}),
    "qwen3_5": ("qwen3_5_text", "qwen3_5_nothink", _RECURRENT),
    "softcap": ("gemma2", "gemma", {}),
    # Its layers differ in the size of their heads.
    "gemma4": ("gemma4_text", "gemma", _PER_LAYER),
    # Its window never reaches the attention function, and its router is a linear layer.
    "phimoe": ("phimoe", "phi3", {"num_local_experts": 4, "sliding_window": 7}),
}


def network(architecture="llama", device="cpu", **overrides):
    """The same weights each time, and their tokenizer."""
    kind, family, extra = ARCHITECTURES[architecture]
    tokenizer = new_tokenizer(family)
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 4096,
        "initializer_range": 0.15,
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    if kind == "gpt2":
        del sizes["num_key_value_heads"], sizes["head_dim"]
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | extra | overrides))
    for name, each in made.named_parameters():
        if name.endswith("A_log"):  # or it would forget within a few tokens, and hide a wrong state
            each.data.fill_(-4)
    return made.to(device).eval(), tokenizer


def model(architecture="llama", device="cpu", **options):
    return HFModel(*network(architecture, device), name="hf:tiny", **options)


def saved(folder, architecture="llama", **overrides):
    for part in network(architecture, **overrides):
        part.save_pretrained(folder)
    return str(folder)


def ask(model, conversations, tools=(), **sampling):
    """Steps for several conversations at once. Each has its own random stream."""

    async def together():
        requests = [
            Request(messages=messages, tools=list(tools), sampling=Sampling(**sampling), random_stream=at)
            for at, messages in enumerate(conversations)
        ]
        return await asyncio.gather(*map(model.complete, requests))

    return asyncio.run(together())


def one_by_one(network, prompt, completion, temperature=1.0):
    """The log-probabilities of a completion, from an ordinary forward pass of its own."""
    ids = torch.tensor([[*prompt, *completion]], device=network.device)
    logits = network(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / temperature, -1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def gradient(network):
    return torch.cat([each.grad.flatten() for each in network.parameters() if each.requires_grad])


def relative_error(found, expected):
    assert expected.norm() > 0
    return ((found - expected).norm() / expected.norm()).item()


def nudge(network, size=0.02):
    """Move the trainable weights, the same way each time. A fresh LoRA is zero, and would hide faults."""
    noise = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for each in network.parameters():
            if each.requires_grad:
                each += size * torch.randn(each.shape, generator=noise).to(each)


class Coin(Benchmark):
    """One tool call, then a word. The expert says "no" as often as "yes", and only "yes" is right."""

    system_prompt = "Go."

    def tasks(self, split, seed):
        return (Task(id=str(number), prompt="Toss.", split=split) for number in range(16))

    def open(self, task):
        def toss() -> str:
            """Toss."""
            return "ok"

        return Environment(tools=[toss])

    def verify(self, task, environment, answer):
        return answer == "yes"

    def expert(self, task):
        yield ToolCall(name="toss")
        return "yes" if int(task.id) % 2 else "no"
