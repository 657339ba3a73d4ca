"""Writes a trained policy as a plain Hugging Face folder."""

import json
import tempfile
from pathlib import Path

import torch
from transformers import GenerationConfig

from tracegym.core.checkpoint import Checkpoint
from tracegym.core.errors import warn
from tracegym.plugins.models.hf.weights import without_bars
from tracegym.trainers.policy import Policy


def save(policy: Policy, checkpoint: Checkpoint, folder: Path) -> None:
    """Merge LoRA into the weights and write them. The policy cannot be trained further."""
    with policy.model.updating():
        # In bf16, merging would round about half of a small update away.
        network = policy.network.to("cpu", torch.float32)
        if policy.lora is not None:
            network = policy.lora.merge_and_unload()
    try:
        network.generation_config.validate(strict=True)
    except ValueError as error:  # transformers loads such a config, but will not write it
        warn(f"The base model's generation settings are left out of the checkpoint: {error}")
        network.generation_config = GenerationConfig.from_model_config(network.config)
    # Plain transformers must stop where a turn ends, which the base model's config may not know.
    network.generation_config.eos_token_id = sorted(policy.model.chat.stop_ids)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as scratch, without_bars():
        staged = Path(scratch)
        network.save_pretrained(staged)
        policy.model.tokenizer.save_pretrained(staged)
        checkpoint.write(staged)
        (staged / "README.md").write_text(_model_card(checkpoint), encoding="utf-8")
        # The config goes last: until it is there, nothing takes the folder for a model.
        for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(folder / path.name)


def _model_card(checkpoint: Checkpoint) -> str:
    on_hub = not Path(checkpoint.base_model).exists()
    base = f"base_model: {json.dumps(checkpoint.base_model)}\n" if on_hub else ""
    stages = ", then ".join(stage.name.upper() for stage in checkpoint.recipe)
    return f"""---
{base}library_name: transformers
pipeline_tag: text-generation
tags: [tracegym]
---

# An agent model trained with tracegym

`{checkpoint.base_model}`, trained with {stages}. The base model's licence applies.
`tracegym.json` has the settings, the data's hashes and any evaluation.

```python
import tracegym

model = tracegym.load("path/to/this/folder", framework="langchain")  # or "autogen", "strands"
```

transformers loads it too. Use the chat template in this folder: it is the one that was trained.
"""
