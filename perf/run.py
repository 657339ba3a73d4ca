"""The benchmark's command line."""

import json
import os
import sys
from pathlib import Path

import click

if not __package__:  # run as a script: `perf` must be importable, and its modules not by their bare names
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from perf.bench import Bench
from perf.demo import Recipe
from perf.grpo_rows import GENERATIONS
from perf.results import text
from perf.rows import NAMES, USUAL, measure
from perf.sft_rows import BATCHINGS
from perf.sides import own_process
from tracegym import InputError, TracegymError


@click.command(epilog=f"Rows: {', '.join(NAMES)}.")
@click.argument("names", metavar="[ROW]...", nargs=-1, type=click.Choice(NAMES))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
@click.option("--repeats", type=click.IntRange(1, 100), default=Bench.repeats, show_default=True)
@click.option("--scale", type=click.FloatRange(0.001, 1), default=1.0, help="A share of each row's size.")
@click.option("--checkpoint", type=click.Path(path_type=Path), help="A model after SFT on the demo's tasks.")
@click.option("--model", default=Recipe().model, show_default=True, help="The base model.")
@click.option("--batching", type=click.Choice(BATCHINGS), help="The peer's. Left out: the fastest.")
@click.option("--generation", type=click.Choice(GENERATIONS), help="The peer's. Left out: the fastest.")
@click.option(
    "--precision", type=click.Choice(["auto", "fp32", "bf16"]), default="auto", help="Of both sides."
)
def main(
    names: tuple[str, ...],
    as_json: bool,
    repeats: int,
    scale: float,
    checkpoint: Path | None,
    model: str,
    batching: str | None,
    generation: str | None,
    precision: str,
) -> None:
    """Time tracegym beside TRL. With no ROW, all but the large ones are run."""
    if checkpoint and not (checkpoint / "config.json").is_file():
        raise click.UsageError(f"{checkpoint} holds no model. Give one that SFT wrote, or leave it out.")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # TRL refuses to run in sight of several GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    found = {}
    try:
        with own_process() as ours, own_process() as peer:
            bench = Bench(
                ours, peer, Recipe(model=model), repeats, scale, checkpoint, batching, generation, precision
            )
            for name, row in measure(bench, names or USUAL):
                found[name] = row
                click.echo(text(name, row), err=True)
    except TracegymError as error:
        raise (click.UsageError if isinstance(error, InputError) else click.ClickException)(
            str(error)
        ) from error
    finally:  # the rows that finished are worth having, whatever ended the run
        if found:
            click.echo(
                json.dumps(found, indent=2) if as_json else "\n".join(map(text, found, found.values()))
            )


if __name__ == "__main__":
    main()
