"""The model card: what was trained, how well it does, and how to run it."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracegym.core.checkpoint import Calibration, Checkpoint
from tracegym.engine.vllm.settings import LORA_RANKS
from tracegym.evaluation.sharing import Sharing, is_hub_id
from tracegym.trainers.export.templates import SERVING_FILE, vllm_parser

_SETTINGS = (
    *("lora_rank", "learning_rate", "epochs", "batch_size", "steps", "rollouts", "loss_type", "seed"),
    "chat_template_kwargs",
)
_DATA = ("benchmark", "agent", "trajectories", "tasks", "difficulty", "rewards", "sha256")


def write_card(checkpoint: Checkpoint, folder: Path, template: str, rank: int | None = None) -> None:
    """`rank` is that of the LoRA, if the folder holds no more than that."""
    checkpoint = Sharing().checkpoint(checkpoint)
    on_hub = is_hub_id(checkpoint.base_model)
    base = f"base_model: {json.dumps(checkpoint.base_model)}\n" if on_hub else ""
    stages = ", then ".join(stage.name.upper() for stage in checkpoint.recipe)
    what = "A LoRA adapter for " if rank else ""
    parts = [
        f"---\n{base}library_name: {'peft' if rank else 'transformers'}\n"
        "pipeline_tag: text-generation\ntags: [tracegym]\n---",
        "# An agent model trained with tracegym",
        f"{what}{_code(checkpoint.base_model)}{f', trained with {_plain(stages)}' if stages else ''}. "
        "The base model's licence applies. It was trained for one job, and may have got worse at others.",
        *_recipe(checkpoint),
        *_evaluation(checkpoint.evaluation or {}),
        *_fallback(checkpoint.calibration),
    ]
    if checkpoint.system_prompt:
        advice = "This prompt was evolved for the model. Send it as the system message: no server adds it."
        parts += ["## System prompt", advice, _block("text", checkpoint.system_prompt)]
    parts += [
        "## Use",
        "Use the chat template in this folder: it is the one that was trained."
        + " Put the base model's folder beside this one." * bool(rank and not on_hub),
        _block("python", _loading(checkpoint, rank)),
        "Serve it with vLLM from this folder, and point any OpenAI client at `http://127.0.0.1:8000/v1`:",
        _block("bash", _serving(checkpoint, folder, template, rank)),
    ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8", errors="replace")


def _recipe(checkpoint: Checkpoint) -> list[str]:
    rows = [
        f"| {_plain(stage.name)} | {_listed(stage.settings, _SETTINGS)} | {_listed(stage.data, _DATA)} |"
        for stage in checkpoint.recipe
    ]
    table = "\n".join(["| Stage | Settings | Data |", "|---|---|---|", *rows])
    return (
        ["## Recipe", table, "`tracegym.json` has more settings, and each update's metrics."] if rows else []
    )


def _evaluation(result: Mapping[str, Any]) -> list[str]:
    if not (result.get("tasks") and "solved" in result):
        return ["## Evaluation", "None is recorded. Measure it with `tracegym eval`."]
    settings, count = result.get("settings") or {}, f"{result['solved']} of {result['tasks']}"
    agreed = str(settings.get("benchmark")).startswith("steps:")
    text = f"It agreed with the recorded model in {count} calls" if agreed else f"It solved {count} tasks"
    text += f" ({result['solved'] / result['tasks']:.1%})"
    if interval := result.get("ci95"):
        text += f", with a 95% interval of {interval[0]:.1%} to {interval[1]:.1%}"
    return ["## Evaluation", f"{text}. {_listed(settings, tuple(settings))}".strip()]


def _fallback(calibration: Calibration | None) -> list[str]:
    if calibration is None or calibration.threshold is None:
        return []
    return [
        "## Fallback",
        f"With a larger model behind it, it kept {calibration.kept} of {calibration.calls} validation calls, "
        f"and {calibration.agreed} of those agreed. The threshold in `tracegym.json` holds only for these "
        "weights and this prompt, so do not use it after quantizing or further training.",
    ]


def _loading(checkpoint: Checkpoint, rank: int | None) -> str:
    if rank:
        return (
            "from peft import PeftModel\nfrom transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
            f"base = AutoModelForCausalLM.from_pretrained({json.dumps(checkpoint.base_model)})\n"
            'model = PeftModel.from_pretrained(base, ".")\ntokenizer = AutoTokenizer.from_pretrained(".")'
        )
    return 'import tracegym\n\nmodel = tracegym.load(".", framework="langchain")  # or "autogen", "strands"'


def _serving(checkpoint: Checkpoint, folder: Path, template: str, rank: int | None) -> str:
    lines = ["vllm serve . --served-model-name agent --host 127.0.0.1"]
    if rank:
        limit = next((each for each in LORA_RANKS if each >= rank), rank)
        lines = [
            f"vllm serve {shlex.quote(checkpoint.base_model)} --host 127.0.0.1",
            f"--enable-lora --lora-modules agent=. --max-lora-rank {limit}",
        ]
    if (folder / SERVING_FILE).exists() or rank:
        lines.append(
            f"--chat-template ./{SERVING_FILE if (folder / SERVING_FILE).exists() else 'chat_template.jinja'}"
        )
    if parser := vllm_parser(template):
        lines.append(f"--enable-auto-tool-choice --tool-call-parser {parser}")
    return " \\\n  ".join(lines)


def _listed(values: Mapping[str, Any], names: tuple[str, ...]) -> str:
    given = [name for name in names if values.get(name) not in (None, [], {}, "")]
    return ", ".join(_code(f"{name}={values[name]}") for name in given)


def _plain(text: str) -> str:
    return re.sub(r"[^\w ,.-]", "_", text)


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def _block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
