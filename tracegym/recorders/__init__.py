"""Registers the built-in recorders."""

from tracegym.core.hooks import Lazy, Offers, hookimpl


@hookimpl
def tracegym_recorders() -> Offers:
    return {
        "sqlite": Lazy("tracegym.recorders.store:Store", "The SQLite store."),
        "jsonl": Lazy("tracegym.recorders.jsonl:JsonlRecorder", "One JSON line for each event."),
    }
