"""Runs networks: loading them, attention over prefix trees, the sampler, and vLLM. It imports only `core`.

The two models that others use are `sampler.model.HFModel` and `vllm.model.VLLMModel`. Trainers also use
`tree`, `networks` and the fast layers. `tree.trie`, `dimensions`, `vllm.settings` and `vllm.checks` can
be imported without torch.
"""

#: The modules that other packages may import.
__all__ = [
    "constraints",
    "dimensions",
    "linear",
    "networks",
    "resources",
    "rounding",
    "sampler",
    "tokens",
    "tree",
    "vllm",
]
