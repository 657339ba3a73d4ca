"""The folder that a server of our own reads its weights from."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tracegym.core.checkpoint import locate_model
from tracegym.core.errors import InfraError, describe
from tracegym.engine.networks import empty_network
from tracegym.engine.rounding import kept_in_fp32, needs_rounding, stochastic_round


@contextmanager
def weights_to_serve(name: str, *, in_bf16: bool) -> Iterator[str]:
    """vLLM would round a checkpoint to the nearest bf16, and lose most of a small update.

    So it is given a copy that is rounded as the trainer's weights are.
    """
    source = locate_model(name)
    if not (in_bf16 and needs_rounding(name, torch.bfloat16)):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="tracegym-vllm-") as folder:
        try:
            _copy(Path(source), Path(folder))
        except Exception as error:  # safetensors has errors of its own
            raise InfraError(
                f"Cannot write the bf16 copy of {name} that vLLM serves: {describe(error)}. "
                "If the disk is full, set TMPDIR to one with room for half of the checkpoint."
            ) from error
        yield folder


def _copy(source: Path, target: Path) -> None:
    spared = kept_in_fp32(empty_network(AutoConfig.from_pretrained(source, trust_remote_code=False)))
    for path in filter(Path.is_file, source.iterdir()):
        if path.suffix == ".safetensors":
            tensors = load_file(path)
            for key, each in tensors.items():
                if each.is_floating_point() and not spared(key):
                    tensors[key] = stochastic_round(each, torch.bfloat16)
            save_file(tensors, target / path.name, {"format": "pt"})
        elif not path.name.startswith("."):
            shutil.copyfile(path, target / path.name)
    config = json.loads((source / "config.json").read_bytes())
    for part in (config, config.get("text_config", {})):
        part["dtype"] = "bfloat16"
    (target / "config.json").write_text(json.dumps(config))
