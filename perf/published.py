"""Networks with the dimensions of published models, and random weights."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tracegym.testing.tiny import save_tiny_model

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
_QWEN3 |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}

PUBLISHED: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-4B": _QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "Qwen/Qwen3-8B": _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False},
    "Qwen/Qwen3.5-27B": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": False,
        "text_config": {
            "vocab_size": 248320,
            "hidden_size": 5120,
            "intermediate_size": 17408,
            "num_hidden_layers": 64,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
            "num_attention_heads": 24,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 48,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "max_position_embeddings": 262144,
        },
    },
}


def folder_of(parent: Path, name: str, **changes: Any) -> str:
    """A folder with only config.json."""
    folder = parent / name.rpartition("/")[2]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name] | changes))
    return str(folder)


def text_config(name: str, layers: int | None, scale: float) -> Any:
    """With only its first `layers`. Below a scale of 1, it is narrower and shallower too."""
    given = dict(PUBLISHED[name])
    config = AutoConfig.for_model(given.pop("model_type"), **given).get_text_config().to_dict()
    count = max(round((layers or config["num_hidden_layers"]) * scale), 4)
    config |= {"num_hidden_layers": count, "layer_types": config["layer_types"][:count]}
    if scale < 1:
        config |= {
            key: max(round(config[key] * scale / 64), 1) * 64 for key in ("hidden_size", "intermediate_size")
        }
        config |= {"vocab_size": max(round(config["vocab_size"] * scale), 512), "head_dim": 32}
        config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
        if "linear_num_key_heads" in config:
            config |= {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
    return AutoConfig.for_model(config.pop("model_type"), **config)


def random_model(config: Any, device: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The same weights in every process, and a tokenizer of bytes."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(save_tiny_model(Path(folder)))
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype).eval(), tokenizer
