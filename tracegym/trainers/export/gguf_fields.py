"""A model's vocabulary, shape and weights as the fields and tensors that llama.cpp reads."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import TokenType
from safetensors import safe_open
from tokenizers import Regex, pre_tokenizers  # type: ignore[import-untyped,unused-ignore]
from torch import Tensor

from tracegym.core.errors import InputError
from tracegym.core.system.progress import progress
from tracegym.engine.dimensions import heads_of

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PROBE = (
    "It's WE'LL camelCase x_y9  1234567 a 42   7.50\n\n  {\"a\": [1]}\r\n\t-rf /tmp/a.b;\n/c \n"
    "naïve cafe\u0301 日本語 テスト 한국 привет हिन्दी 🙂!! end   "
)
_FAMILIES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def splitter_of(tokenizer: Any) -> tuple[str, bool] | None:
    """The nearest of llama.cpp's, and whether it splits alike. None if the tokenizer is of another kind."""
    backend = tokenizer.backend_tokenizer
    config = json.loads(backend.to_str())
    if config["model"]["type"] != "BPE" or "ByteLevel" not in json.dumps(config["pre_tokenizer"]):
        return None
    own = set(backend.pre_tokenizer.pre_tokenize_str(_PROBE))
    differences = {name: len(own ^ set(each.pre_tokenize_str(_PROBE))) for name, each in _splitters().items()}
    nearest = min(differences, key=differences.__getitem__)
    return nearest, not differences[nearest]


def add_vocabulary(writer: Any, tokenizer: Any, splitter: str, size: int) -> None:
    """`size` is the number of embeddings, which may be more than there are tokens."""
    words = {id: word for word, id in tokenizer.get_vocab().items()}
    added = {
        id: TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        for id, token in tokenizer.added_tokens_decoder.items()
    }
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([words.get(id, f"[PAD{id}]") for id in range(size)])
    writer.add_token_types(
        [added.get(id, TokenType.NORMAL if id in words else TokenType.UNUSED) for id in range(size)]
    )
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    # llama.cpp takes token 11 for one that is not named.
    writer.add_bos_token_id(
        tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.pad_token_id is not None:
        writer.add_pad_token_id(tokenizer.pad_token_id)


def obstacle(config: Any) -> str | None:
    """What keeps this module from writing the network."""
    if config.model_type not in _FAMILIES:
        return f"its architecture is {config.model_type}"
    if config.hidden_act != "silu" or "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "it has a sliding window or an unusual activation"
    rope = config.rope_parameters
    plain = rope["rope_type"] in ("default", "linear", "yarn") and rope.keys() <= _ROPE_KEYS
    if not (plain or (rope["rope_type"], config.model_type) == ("llama3", "llama")):
        return f"its positions are scaled as {rope}"
    return None


def add_shape(writer: Any, config: Any, precision: str) -> None:
    rope = config.rope_parameters
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if precision == "f32" else f"MOSTLY_{precision.upper()}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(heads_of(config).size)
    writer.add_value_length(heads_of(config).size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(heads_of(config).size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        writer.add_tensor("rope_freqs.weight", _slowdowns(rope, heads_of(config).size).numpy())


def add_weights(writer: Any, config: Any, paths: Sequence[Path], precision: str) -> None:
    """One tensor at a time, so that a large model needs little memory."""
    names = gguf.get_tensor_name_map(_FAMILIES[config.model_type], config.num_hidden_layers)
    files: list[Any] = [safe_open(path, "pt") for path in paths]  # type: ignore[no-untyped-call,unused-ignore]
    entries = [(file, name) for file in files for name in file.keys()]  # noqa: SIM118 - it is no dict
    with progress("Writing GGUF", len(entries)) as advance:
        for file, name in entries:
            if (theirs := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
                raise InputError(f"llama.cpp has no place for the weights {name}. Use --format hf.")
            weight = file.get_tensor(name).float()
            if config.model_type == "llama" and theirs.split(".")[-2] in ("attn_q", "attn_k"):
                # transformers rotates a head's two halves against each other, and llama.cpp neighbours.
                weight = (
                    weight.unflatten(0, (-1, 2, heads_of(config).size // 2)).transpose(1, 2).flatten(0, 2)
                )
            kind = _type_of(name, weight, precision)
            writer.add_tensor(theirs, gguf.quantize(weight.contiguous().numpy(), kind), raw_dtype=kind)
            advance("")


def _splitters() -> dict[str, Any]:
    """GGUF holds no pattern for splitting text into words, only the name of one that llama.cpp knows."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    found = {"gpt-2": gpt2, "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), gpt2])}
    for name, digits in (("qwen2", r"\p{N}"), ("llama-bpe", r"\p{N}{1,3}")):
        split = pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated")
        found[name] = pre_tokenizers.Sequence([split, to_bytes])
    return found


def _type_of(name: str, weight: Tensor, precision: str) -> Any:
    if not weight.isfinite().all():
        raise InputError(f"The weights {name} are not all numbers. Train again with a lower learning rate.")
    if weight.ndim == 1:
        return gguf.GGMLQuantizationType.F32
    if precision == "q8_0" and weight.shape[-1] % 32:  # it works in blocks of 32
        precision = "f16"
    if precision == "f16" and weight.abs().max() > torch.finfo(torch.float16).max:
        raise InputError(f"The weights {name} are too large for f16. Give --quantize bf16.")
    return gguf.GGMLQuantizationType[precision.upper()]


def _slowdowns(rope: dict[str, Any], size: int) -> Tensor:
    """Llama 3 divides slow frequencies by `factor`, leaves fast ones, and blends those between."""
    frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * torch.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    slowdowns: Tensor = 1 / (kept + (1 - kept) / rope["factor"])
    return slowdowns
