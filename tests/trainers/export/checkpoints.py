"""Tiny checkpoints, and the programs that run them."""

import os
import shutil

import pytest
from tokenizers import Regex, pre_tokenizers

from tests import tiny
from tests.core.chat.families import new_tokenizer
from tracegym import Checkpoint
from tracegym.core.chat import ChatFormat
from tracegym.core.checkpoint import Stage
from tracegym.core.settings import SFTSettings
from tracegym.trainers.export.hf import save
from tracegym.trainers.policy import Policy

NEEDS_LLAMA_CPP = pytest.mark.skipif(
    not (shutil.which("llama-server") or os.environ.get("CI")), reason="needs llama.cpp on PATH"
)
NEEDS_OLLAMA = pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on PATH")

_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_FIRST = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
#: The patterns in these families' own tokenizer.json.
_PATTERNS = {"qwen2_5": _FIRST + _REST, "qwen3": _FIRST + _REST, "llama3_1": _FIRST + "{1,3}" + _REST}


def untrained(folder, architecture="llama", family=None, system_prompt=None, **overrides):
    """Its tokenizer splits words as that of the real family does."""
    family = family or tiny.ARCHITECTURES[architecture][1]
    tokenizer = new_tokenizer(family)
    steps = [pre_tokenizers.Split(Regex(_PATTERNS[family]), "isolated")] if family in _PATTERNS else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not steps)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    ChatFormat(tokenizer)
    network, _ = tiny.network(architecture, vocab_size=len(tokenizer) + 3, **overrides)
    tiny.nudge(network, 0.1)  # biases and norms start as zeros and ones, which would hide a mix-up
    for part in (network, tokenizer):
        part.save_pretrained(folder)
    Checkpoint(base_model="some/model", system_prompt=system_prompt).write(folder)
    return folder


def trained(base, folder, *ranks, dtype=None):
    """As after a stage for each rank, each of which starts from the saved weights of the one before."""
    checkpoint, source = Checkpoint(base_model=str(base)), base
    for number, rank in enumerate(ranks):
        settings = SFTSettings(lora_rank=rank, seed=number, precision="fp32")
        policy = Policy.load(str(source), settings)
        if dtype:
            policy.network.to(dtype)
        tiny.nudge(policy.network, 0.02)
        stage = Stage(name="sft", settings=settings.model_dump(), data={"trajectories": 7}, history=[])
        checkpoint = checkpoint.model_copy(update={"recipe": [*checkpoint.recipe, stage]})
        save(policy, checkpoint, source := folder / f"stage-{number}")
    return source
