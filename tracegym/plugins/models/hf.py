"""The `hf:` plugin: a Hugging Face model that is sampled in this process."""

from tracegym.engine.networks import best_device, compute_dtype, load_weights
from tracegym.engine.sampler.model import HFModel


def load(name: str) -> HFModel:
    """`name` is an id on huggingface.co, or a folder."""
    device = best_device()
    return HFModel(*load_weights(name, device, compute_dtype(device)), name=f"hf:{name}")
