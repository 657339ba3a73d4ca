"""Where trajectories are kept, and how they are read again. This module registers the built-in recorders.

`sqlite` is the store and `jsonl` the trace file, and `traces` opens either. `formats` imports and exports
other tools' files, and `redaction` keeps secrets out of all of them.
"""

from typing import TYPE_CHECKING

from tracegym.core.hooks import Lazy, Offers, hookimpl

if TYPE_CHECKING:
    from tracegym.core.stored import Traces

#: The modules that other packages may import.
__all__ = [
    "catalogue",
    "formats",
    "jsonl",
    "paths",
    "redaction",
    "serialization",
    "solves",
    "sqlite",
    "summary",
    "traces",
]


@hookimpl
def tracegym_recorders() -> Offers:
    return {
        "sqlite": Lazy("tracegym.recorders.sqlite.store:Store", "The SQLite store."),
        "jsonl": Lazy("tracegym.recorders.jsonl:JsonlRecorder", "One JSON line for each event."),
        "otel": Lazy("tracegym.recorders.otel:OtelRecorder", "Live OpenTelemetry spans.", "otel"),
    }


@hookimpl
def tracegym_formats() -> Offers:
    from tracegym.recorders.formats import BUILT_IN

    return BUILT_IN


@hookimpl(trylast=True)
def tracegym_open_traces(path: str) -> "Traces":
    from tracegym.recorders.traces import open_read_only

    return open_read_only(path)
