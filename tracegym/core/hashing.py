"""Hashes of texts, values and weights, and seeds that are the same in every process."""

import hashlib
import json
from pathlib import Path
from typing import Any


def derive_seed(*parts: object) -> int:
    """A 63-bit seed from the text of the parts."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8]) >> 1


#: What decides a model's replies. Its card, tracegym.json and results kept beside it do not.
_MODEL_FILES = (
    "*.safetensors *.bin *.index.json config.json *_config.json tokenizer* *.model vocab* merges.txt "
    "special_tokens_map.json added_tokens.json chat_template.*"
)


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def value_hash(*values: Any) -> str:
    return text_hash(json.dumps(values, sort_keys=True, default=str))


def weights_hash(folder: Path) -> str:
    files = {path for pattern in _MODEL_FILES.split() for path in folder.glob(pattern) if path.is_file()}
    return value_hash({path.name: file_hash(path) for path in files})


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
