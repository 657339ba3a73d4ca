"""`python -m perf.plan_accuracy`: what `tracegym plan` says of SFT, against the peak of a real run."""

import json
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click

import tracegym
from tracegym.app.cli.output import print_table
from tracegym.core.checkpoint import locate_model

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_TOLERANCE = 0.2


def measure(model: str, context: int, lora_rank: int) -> dict[str, Any]:
    """Plan, then train for two updates and write the checkpoint. Call it in a process of its own."""
    import torch

    # Each update has one sequence, and the second has the optimiser's state beside it.
    options: dict[str, Any] = {"max_length": context, "batch_size": 1, "epochs": 2, "lora_rank": lora_rank}
    need = tracegym.plan({"model": model, "benchmark": "minictf", "sft": options, "grpo": None}).stages[0]
    with tempfile.TemporaryDirectory() as folder:
        _write_run(Path(folder, "traces.db"), model, context)
        tracegym.train_sft(model, store=Path(folder, "traces.db"), out=Path(folder, "out"), **options)
    if need.place == "gpu":  # the allocator counts tensors only
        planned, measured = need.total - need.overhead, torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        planned, measured = need.total, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    point = {"model": model, "context": context, "lora_rank": lora_rank, "on": need.place}
    return point | {"planned": planned, "measured": measured, "error": planned / measured - 1}


def _write_run(path: Path, model: str, context: int) -> None:
    """One call that fills the context, with a quarter of it as the reply."""
    from transformers import AutoTokenizer

    from tracegym.core.chat import ChatFormat

    chat, reply = ChatFormat(AutoTokenizer.from_pretrained(locate_model(model))), context // 4
    frame = len(chat.prompt([tracegym.Message(role="user", content="a")], []))
    question = tracegym.Message(role="user", content="a" + " a" * (context - reply - frame - 2))
    answer = tracegym.Message(role="assistant", content="b" + " b" * (reply - 1))
    step = tracegym.Step(messages=[question], output=answer)
    with tracegym.Store(path) as store:
        store.add(tracegym.Trajectory(id="long", status="done", steps=[step], answer=answer.content))


@click.command(context_settings={"show_default": True})
@click.option("--model", "models", multiple=True, default=MODELS, help="An id or folder. May be repeated.")
@click.option("--context", "contexts", type=click.IntRange(128), multiple=True, default=(512, 2048))
@click.option("--lora-rank", type=click.IntRange(0), default=16, help="0 trains the full weights.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON value on stdout.")
def main(models: tuple[str, ...], contexts: tuple[int, ...], lora_rank: int, as_json: bool) -> None:
    """Compare `plan` with the measured peak. Exits 1 if it is off by more than 20% anywhere."""
    points = [(model, context, lora_rank) for model in models for context in contexts]
    # A GPU's peak is counted for each process, so there the points can share the wait for imports.
    with _fresh_processes(1) as pool:
        workers = min(len(points), 4) if pool.submit(_has_large_gpu).result() else 1
    with _fresh_processes(workers) as pool:
        rows = list(pool.map(measure, *zip(*points, strict=True)))
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        print_table(("model", "context", "on", "planned MB", "measured MB", "error"), map(_cells, rows))
    if any(abs(row["error"]) > _TOLERANCE for row in rows):
        raise click.ClickException(f"The plan is off by more than {_TOLERANCE:.0%}.")


def _fresh_processes(workers: int) -> ProcessPoolExecutor:
    """The parent must stay small: on Linux a child's peak starts at its parent's."""
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def _has_large_gpu() -> bool:
    from tracegym.pipeline.planning.devices import this_machine

    return (device := this_machine()).kind == "cuda" and device.memory > 60e9


def _cells(row: dict[str, Any]) -> list[object]:
    sizes = (f"{row[name] / 1e6:,.0f}" for name in ("planned", "measured"))
    return [row["model"], row["context"], row["on"], *sizes, f"{row['error']:+.1%}"]


if __name__ == "__main__":
    main()
