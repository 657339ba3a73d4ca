"""`report.html`: a run's result, its uncertainty, its curves and how to repeat it, in one file."""

import json
import re
from collections.abc import Mapping
from contextlib import closing
from datetime import UTC, datetime
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from tracegym.app.report import wording
from tracegym.app.transcript import passages
from tracegym.app.viewer.assets import PLOTLY_STYLE, STATIC, allowing, plotly_script
from tracegym.app.viewer.charts import charts_of
from tracegym.app.viewer.evaluations import marks_on, paired
from tracegym.app.viewer.groups import training_runs
from tracegym.app.viewer.source import Source
from tracegym.core.errors import TracegymError, printable, warn
from tracegym.core.system.files import write_whole
from tracegym.core.trajectory import name_of
from tracegym.evaluation.provenance import versions
from tracegym.evaluation.sharing import Sharing, short_name
from tracegym.pipeline.recipe.report import Report
from tracegym.recorders.redaction.censor import Censor

FILE = "report.html"
_OWN = resources.files(__name__)
_MOST_ENTRIES, _MOST_CHARACTERS = 24, 700


def write_html(report: Report, recipe: Mapping[str, Any], command: str, benchmark: str) -> None:
    """Into the run's folder, with the recipe as it was given. A failure is a warning: the run is safe."""
    path = Path(report.folder) / FILE
    try:
        write_whole(path, _page(report, json.loads(json.dumps(recipe, default=str)), command, benchmark))
    except ImportError as error:
        warn(f"{path} needs the 'train' extra in full ({error}). Install tracegym again.")
    except (TracegymError, OSError) as error:
        warn(f"{path} was not written: {error}")


def _page(report: Report, recipe: dict[str, Any], command: str, benchmark: str) -> str:
    from jinja2 import Environment, StrictUndefined
    from markupsafe import Markup

    stages, sharing = report.stages, Sharing()
    for settings in (recipe, *(stage.settings for stage in stages)):
        sharing.settings(settings)
    censor = Censor([*sharing.withheld, ("folder", str(Path(report.folder).absolute()))])
    with closing(Source(Path(report.folder) / "traces.db")) as source:
        latest = {run.training.trainer: run for run in training_runs(source)}
        curves = [(run.title, charts_of(run)) for run in latest.values()]
        example = _example(report, source, censor)
    numbers = json.dumps(
        [[chart | {"series": _named(chart, censor)} for chart in charts] for _, charts in curves]
    )
    style = "".join(each.read_text("utf-8") for each in (STATIC / "base.css", _OWN / "report.css"))
    own = "".join(each.read_text("utf-8") for each in (STATIC / "charts.js", _OWN / "report.js"))
    # Inside a script element, these would end it or change how the rest is read.
    library = re.sub(r"<(?=/script|!--)", r"\\x3C", plotly_script(), flags=re.IGNORECASE) if curves else ""
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        # Markup is the report's own.
        finalize=lambda value: printable(censor.text(value)) if type(value) is str else value,
    )
    environment.filters |= {"percent": wording.percent, "points": wording.points, "p": wording.p_value}
    return environment.from_string((_OWN / "report.jinja").read_text("utf-8")).render(
        policy=Markup(
            f"default-src 'none'; base-uri 'none'; form-action 'none'; style-src {allowing(style)} "
            f"{PLOTLY_STYLE}; script-src {allowing(library)} {allowing(own)}"
        ),
        style=Markup(style),
        library=Markup(library),
        script=Markup(own),
        numbers=Markup(numbers.replace("<", r"\u003c")),
        report=report.model_copy(update={"warnings": censor.quotes(report.warnings)}),
        model=short_name(recipe["model"]),
        benchmark=short_name(benchmark),
        wording=wording,
        overall=paired(stages[0], stages[-1]),
        changes=[(before, after, paired(before, after)) for before, after in pairwise(stages)],
        marks={stage.name: marks_on(stage) for stage in stages},
        curves=curves,
        example=example,
        recipe=_shared(recipe, censor),
        command=command,
        provenance=stages[-1].provenance,
        versions=stages[-1].provenance.versions if stages[-1].provenance else versions(),
        written=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )


def _shared(recipe: dict[str, Any], censor: Censor) -> str:
    sharing = Sharing(censor.text)
    text = yaml.safe_dump(sharing.settings(recipe), sort_keys=False, allow_unicode=True, width=1000)
    keys = ", ".join(dict(sharing.withheld))
    return f"# Left out or shortened, for privacy. Fill these in: {keys}\n{text}" if keys else text


def _named(chart: dict[str, Any], censor: Censor) -> list[dict[str, Any]]:
    return [each | {"name": printable(censor.text(each["name"]))} for each in chart["series"]]


def _example(report: Report, source: Source, censor: Censor) -> dict[str, Any] | None:
    """The first task that the run gained, or else its first, before and after. None if they were deleted."""
    ends = report.stages[0], report.stages[-1]
    gained = paired(*ends).gained_tasks
    task, sides = next(iter(gained), ends[0].results[0].task), []
    with source.reading() as store:
        for stage, wanted in zip(ends, (False, True), strict=True):
            results = sorted(stage.results, key=lambda each: each.solved != wanted)
            if not (ids := [each.trajectory for each in results if each.task == task]) or not store.has(
                ids[0]
            ):
                return None
            run = store.get(ids[0])
            entries = [entry for part in passages(run) for entry in part if entry.kind != "tools"]
            censor.withhold([entry.text for entry in entries if entry.kind == "system"])
            entries = [entry for entry in entries if entry.kind != "system"]
            # Whole, since a cut could hide the name by which a secret is known.
            *texts, error = censor.quotes([*(entry.text for entry in entries), run.error or ""])
            shown = [
                (entry.kind, _cut(text)) for entry, text in zip(entries[:_MOST_ENTRIES], texts, strict=False)
            ]
            more = len(entries) - len(shown)
            sides.append({"stage": stage.name, "run": run, "entries": shown, "more": more, "error": error})
    # An id that nobody chose is a hash of the prompt, and would confirm a guess at a secret in it.
    return {"task": task if name_of(run.task) else "This", "gained": bool(gained), "sides": sides}


def _cut(text: str) -> str:
    return text.rstrip() if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} …"
