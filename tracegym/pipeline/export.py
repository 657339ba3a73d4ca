"""`export_checkpoint`: a checkpoint for vLLM, llama.cpp or Ollama."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from tracegym.core.checkpoint import FILE, Checkpoint, locate_model
from tracegym.core.errors import InputError
from tracegym.core.hooks import Lazy
from tracegym.core.noun import Noun, Settings
from tracegym.core.registry import Entry
from tracegym.core.system.progress import note
from tracegym.evaluation.sharing import Sharing
from tracegym.pipeline.destinations import check_folder
from tracegym.recorders.redaction.censor import Censor
from tracegym.trainers.export.card import write_card
from tracegym.trainers.export.folder import copy_files, staging, template_of, weights_of
from tracegym.trainers.export.templates import SERVING_FILE, for_servers

QUANTIZATIONS = (
    *("f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q5_1", "q4_k_m", "q4_k_s", "q4_0"),
    *("q4_1", "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)


class ExportOptions(Settings):
    """The flags of `tracegym export`."""

    format: Literal["hf", "gguf"] = Field(
        default="hf", description="hf for transformers and vLLM, gguf for llama.cpp and Ollama."
    )
    adapter: bool = Field(default=False, description="hf: the LoRA alone, for the original base model.")
    base: str | None = Field(
        default=None, description="With --adapter: where the base model is, if it moved."
    )
    quantize: str | None = Field(
        default=None,
        description="gguf: f16 (the usual), f32, bf16, q8_0, or with llama-quantize q4_k_m and others.",
    )
    llama_cpp: str | None = Field(
        default=None, description="gguf: a checkout of llama.cpp, for its converter and its quantizer."
    )


class Exported(Noun):
    format: str
    #: The folder, or the GGUF file.
    path: str
    modelfile: str | None = None
    #: Of the LoRA, if it was written alone.
    rank: int | None = None
    #: The size of each file that was written, in bytes.
    files: dict[str, int]


def export_checkpoint(
    checkpoint: str | os.PathLike[str], out: str | os.PathLike[str], format: str = "hf", **options: Any
) -> Exported:
    """Write a checkpoint for another runtime. `options` are the flags of `tracegym export`.

    Nothing is replaced, and after a failure nothing is left.
    """
    settings = ExportOptions(format=format, **options)
    check(settings)
    folder, path = _locate(checkpoint), _expanded(out)
    if not os.fspath(out).strip() or not path.name.isprintable() or '"' in path.name:
        raise InputError(f"{os.fspath(out)!r} cannot name a model. Choose another --out.")
    return (_gguf if settings.format == "gguf" else _hf)(folder, path, settings)


def check(settings: ExportOptions) -> None:
    needs = {
        "adapter": (settings.format == "hf", "--format hf"),
        "base": (settings.adapter, "--adapter"),
        "quantize": (settings.format == "gguf", "--format gguf"),
        "llama_cpp": (settings.format == "gguf", "--format gguf"),
    }
    for name, (met, need) in needs.items():
        if getattr(settings, name) and not met:
            raise InputError(f"--{name.replace('_', '-')} goes with {need}. Give that too, or leave it out.")
    if settings.quantize is not None and settings.quantize.lower() not in QUANTIZATIONS:
        raise InputError(
            f"There is no --quantize {settings.quantize!r}. Choose from {', '.join(QUANTIZATIONS)}."
        )
    if settings.llama_cpp and not _expanded(settings.llama_cpp).is_dir():
        raise InputError(
            f"There is no folder {settings.llama_cpp}. Give --llama-cpp a checkout of llama.cpp."
        )


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on ~nobody


def _locate(checkpoint: str | os.PathLike[str]) -> Path:
    folder = Path(locate_model(os.fspath(checkpoint).removeprefix("hf:")))
    if not (folder / FILE).is_file():
        raise InputError(
            f"{checkpoint} is not a checkpoint: there is no {folder / FILE}. "
            "Give a folder that tracegym train, run or demo wrote."
        )
    Checkpoint.read(folder)
    weights_of(folder)
    return folder


def _hf(folder: Path, out: Path, settings: ExportOptions) -> Exported:
    check_folder(out, [each.name for each in out.iterdir()] if out.is_dir() else ())
    checkpoint, template = Checkpoint.read(folder), template_of(folder)
    rank = _stacked_rank(checkpoint) if settings.adapter else None
    if rank:
        checkpoint = _uncalibrated(checkpoint)
    base = settings.base or checkpoint.base_model
    shared = _shared(checkpoint.model_copy(update={"base_model": base}))
    with staging(out, shared=True) as staged:
        if rank:
            _load("adapter:write_adapter", "hf --adapter", "train")(
                folder, base, rank, staged, shared.base_model
            )
        copy_files(folder, staged, weights=not rank)
        shared.write(staged)
        if (adapted := for_servers(template)) != template:
            (staged / SERVING_FILE).write_text(adapted, encoding="utf-8")
        write_card(shared, staged, template, rank)
        files = _sizes(staged)
    return Exported(format="hf", path=str(out), rank=rank, files=files)


def _gguf(folder: Path, out: Path, settings: ExportOptions) -> Exported:
    model = out if out.suffix.lower() == ".gguf" else out / "model.gguf"
    if (modelfile := model.with_name("Modelfile")).exists():
        modelfile = model.with_suffix(".Modelfile")
    check_folder(model.parent, [model.name, modelfile.name])
    checkout = _expanded(settings.llama_cpp) if settings.llama_cpp else None
    write = _load("gguf:write_gguf", "gguf", "gguf")
    with staging(model.parent, shared=True) as staged:
        write(
            folder,
            staged / model.name,
            staged / modelfile.name,
            (settings.quantize or "f16").lower(),
            checkout,
            Path(_shared(_uncalibrated(Checkpoint.read(folder))).base_model).name,
        )
        files = _sizes(staged)
    return Exported(format="gguf", path=str(model), modelfile=str(modelfile), files=files)


def _uncalibrated(checkpoint: Checkpoint) -> Checkpoint:
    """A threshold holds only for the very weights that it was measured on."""
    if checkpoint.calibration and checkpoint.calibration.threshold is not None:
        note("This export has no threshold for fallback. Only merged weights in the hf format keep it.")
    return checkpoint.model_copy(update={"calibration": None})


def _shared(checkpoint: Checkpoint) -> Checkpoint:
    """What is withheld is gathered first, since a name that is shared may spell some of it."""
    (first := Sharing()).checkpoint(checkpoint)
    return Sharing(Censor(first.withheld).text).checkpoint(checkpoint)


def _stacked_rank(checkpoint: Checkpoint) -> int:
    ranks = [stage.settings["lora_rank"] for stage in checkpoint.recipe if "lora_rank" in stage.settings]
    if not ranks or not all(isinstance(each, int) and each > 0 for each in ranks):
        raise InputError(
            "This checkpoint has no LoRA to export: a stage trained the full weights, or did not say what it "
            "trained. Leave out --adapter, or train with a --lora-rank above 0."
        )
    return sum(ranks)


def _load(target: str, name: str, extra: str) -> Any:
    return Entry("format", name, "tracegym", Lazy(f"tracegym.trainers.export.{target}", extra=extra)).load()


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.is_file()}
