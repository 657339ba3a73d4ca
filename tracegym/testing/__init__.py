"""The conformance suite for each kind of plugin. It needs no test framework."""

from typing import Any

from tracegym.core.system.references import LoadError
from tracegym.testing.report import Check, Report
from tracegym.testing.subject import CheckSettings, subjects_of
from tracegym.testing.suite import run_suite

__all__ = ["Check", "CheckSettings", "Report", "assert_conforms", "check"]


def check(plugin: Any, kind: str | None = None, **options: Any) -> Report:
    """Run the suite on a name, `name:argument`, `module:attribute`, `file.py:attribute` or an object.

    A name that several kinds share is checked as each. `options` are the flags of `tracegym plugins check`.
    """
    settings = CheckSettings(**options)
    name = plugin if isinstance(plugin, str) else getattr(plugin, "__name__", type(plugin).__name__)
    try:
        subjects = subjects_of(plugin, kind, settings)
    except LoadError as error:
        return Report(plugin=name, checks=[Check.unloaded(kind or "plugin", error)])
    return Report(plugin=name, checks=[each for subject in subjects for each in run_suite(subject)])


def assert_conforms(plugin: Any, kind: str | None = None, **options: Any) -> Report:
    """As `check`, but raises AssertionError with the report if a check fails, or if none could run."""
    report = check(plugin, kind, **options)
    if not report.passed:
        raise AssertionError(report.text())
    return report
