"""Runs the checks of one kind of plugin, each within a time limit, and says how each went."""

import sysconfig
import tempfile
import traceback
from collections.abc import Callable
from concurrent import futures
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tracegym.core.errors import InputError, describe
from tracegym.core.system.references import LoadError
from tracegym.core.system.threads import Worker
from tracegym.testing.report import LOADS, Check, Failed, Skipped
from tracegym.testing.subject import Subject

_MODULES = {"sandbox": "sandboxes"}


def run_suite(subject: Subject) -> list[Check]:
    """Each kind has a module with `prepare(subject)` and `CHECKS`.

    A check takes what `prepare` gave, and may return a word on what it tried. Its name is what it shows.
    An InputError of `prepare` is the user's bad argument, and is raised.
    """
    kind, seconds = subject.kind, subject.settings.timeout
    suite = import_module(f"{__package__}.{_MODULES.get(kind, f'{kind}s')}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, closing(Worker()) as worker:
        try:
            state = _within(worker, seconds, partial(suite.prepare, replace(subject, scratch=Path(scratch))))
        except LoadError as error:
            return [Check.unloaded(kind, error)]
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the plugin's code
            return [_outcome(kind, LOADS, error)]
        found = [Check(kind=kind, name=LOADS, status="passed")]
        for check in suite.CHECKS:
            name = check.__name__.replace("_", " ")
            try:
                detail = _within(worker, seconds, partial(check, state))
                found.append(Check(kind=kind, name=name, status="passed", detail=detail or ""))
            except (Exception, SystemExit) as error:  # noqa: BLE001 - the plugin's code
                found.append(_outcome(kind, name, error))
    return found


def _within(worker: Worker, seconds: float, function: Callable[[], Any]) -> Any:
    running = worker.submit(function)
    if not futures.wait([running], seconds).done:
        worker.close()  # the call may never return, so later ones get a new thread
        raise Failed(f"It did not end within {seconds:g} s.", "Look for what hangs, or raise --timeout.")
    return running.result()


def _outcome(kind: str, name: str, error: BaseException) -> Check:
    if isinstance(error, Skipped):
        return Check(kind=kind, name=name, status="skipped", detail=str(error))
    if isinstance(error, Failed):
        return Check(kind=kind, name=name, status="failed", detail=str(error), remedy=error.remedy)
    detail = describe(error) + _place(error)
    return Check(kind=kind, name=name, status="failed", detail=detail, remedy="Correct what raises this.")


def _place(error: BaseException) -> str:
    """The innermost line that is neither tracegym's nor Python's own."""
    ours, paths = str(Path(__file__).parents[1] / "_")[:-1], sysconfig.get_paths()
    for frame in reversed(traceback.extract_tb((error.__cause__ or error).__traceback__)):
        file = frame.filename
        if not file.startswith((ours, "<")) and ("-packages" in file or not file.startswith(paths["stdlib"])):
            return f" ({file}, line {frame.lineno})"
    return ""
