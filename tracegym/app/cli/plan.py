"""`tracegym plan`."""

from collections.abc import Iterator

import click

from tracegym.app.cli.output import json_option, print_json, print_table
from tracegym.core.errors import printable
from tracegym.pipeline.planning.plan import plan
from tracegym.pipeline.planning.report import PARTS, Need, Plan, Remedy, gigabytes

_PLACES = {"gpu": "GPU", "vllm": "vLLM", "host": "RAM"}
_STAGES = {
    "sft": "learns from example runs",
    "dagger": "learns from a teacher's corrections",
    "grpo": "learns from the model's own attempts",
    "rollouts": "makes those attempts",
    "evolve": "tries system prompts",
    "eval": "measures the solve rate",
    "load": "reads the model",
    "save": "writes the result",
}


@click.command("plan")
@click.argument("recipe")
@click.option("--gpu", metavar="NAME", help="Such as H100, 4xH200 or 24GB. Left out: this machine.")
@click.option("--model", metavar="ID_OR_FOLDER", help="Replaces the recipe's. Its config.json is enough.")
@json_option
def command(recipe: str, gpu: str | None, model: str | None, as_json: bool) -> None:
    """Say how much memory a recipe needs, and whether it fits a GPU.

    Exits 0 whichever the answer is.
    """
    result = plan(recipe, gpu, model=model)
    if as_json:
        print_json(result.model_dump())
    else:
        _print(result)
    for warning in result.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)


def _print(result: Plan) -> None:
    layers, cache = ", ".join(f"{count} {kind}" for kind, count in result.layers.items()), result.kv_cache
    click.echo(printable(f"{result.model}: {result.parameters:,} parameters; layers: {layers}."))
    click.echo(
        f"KV cache at {cache.context:,} tokens: {gigabytes(cache.sequence)} GB a sequence, "
        f"{gigabytes(cache.group)} GB for a group of {cache.group_size}.\n\nEstimated peaks, in GB:"
    )
    header = ("stage", "on", "tokens", *(part.replace("_", " ") for part in PARTS), "total", "room", "fits")
    print_table(header, map(_row, result.stages))
    notes = (f"{need.stage} {_STAGES[need.stage]}. {need.detail}" for need in result.stages)
    click.echo("\n".join(["", *notes, "", *_verdict(result)]))


def _row(need: Need) -> list[str]:
    sizes = [*(getattr(need, part) for part in PARTS), need.total, need.available]
    cells = [gigabytes(size) if size else "-" for size in sizes]
    fits = {True: "yes", False: "no", None: "-"}[need.fits]
    tokens = f"{need.tokens:,}" if need.tokens else "-"
    return [need.stage, _times(need.devices, _PLACES[need.place]), tokens, *cells, fits]


def _verdict(result: Plan) -> Iterator[str]:
    if unchecked := [need.total for need in result.stages if need.available is None]:
        yield f"The machine also needs {gigabytes(max(unchecked))} GB of RAM."
    where = _times(result.gpus, result.device)
    if result.fits:
        yield f"By this estimate, it fits {where}."
        return
    yield f"It does not fit {where}:"
    yield from (f"  {problem}" for problem in result.problems)
    yield "Any one of these would make it fit:" if result.remedies else "Choose a smaller model."
    yield from (f"  {_advice(each, result)}" for each in result.remedies)


def _advice(remedy: Remedy, result: Plan) -> str:
    if remedy.gpu:
        return f"Keep the recipe, and use {_times(remedy.gpus, remedy.gpu)}."
    edits = []
    for place, value in remedy.changes.items():
        section, _, key = place.rpartition(".")
        edit = f"remove `{key}`" if value is None else f"set `{key}: {str(value).lower()}`"
        edits.append(f"{edit} under {section}" if section else edit)
    more = f" It then takes {remedy.gpus} GPUs." if remedy.gpus > result.gpus else ""
    return f"In the recipe, {', '.join(edits)}.{more}"


def _times(count: int, name: str) -> str:
    return f"{count} x {name}" if count > 1 else name
