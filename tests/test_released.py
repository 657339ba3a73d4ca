"""Programs and plugins that were written for release 0.1.0 keep working.

`released/` holds plugins as that release's `plugins new` wrote them. If one fails, mend tracegym, since
users have copies that nobody will update.
"""

from importlib import import_module
from pathlib import Path

import pytest

import tracegym
from tracegym.testing import assert_conforms

RELEASED = Path(__file__).with_name("released")
TOP_LEVEL = """
    Benchmark Checkpoint Comparison Context DataReport Environment Evaluation InfraError InputError
    Lazy LimitError Message Request Sampling Score Step Store Task ToolCall ToolResult TracegymError
    TracegymWarning Trajectory check_plugin collect compare current data_report demo doctor episode
    evaluate evolve export_checkpoint export_traces hookimpl import_traces list_plugins load
    new_plugin open_traces plan record run serve synth train_grpo train_sft view
"""
#: What the manual and the scaffolds showed, by the module that they gave for it.
DEEP = {
    "core.chat": ["ChatFormat"],
    "core.checkpoint": ["Stage"],
    "core.episode": ["Episode", "Sink"],
    "core.formats": ["JoinsPieces", "Lose", "Piece", "ReadsTraces", "Record", "WritesTraces"],
    "core.message": ["Message", "ToolCall"],
    "core.overlap": ["marks_of"],
    "core.protocols": ["Adapter", "CommandResult", "Model", "Recorder"],
    "core.registry": ["registry"],
    "core.rewards": ["open_rewards"],
    "plugins.sandboxes.bubblewrap": ["BubblewrapSandbox"],
    "recorders.redaction": ["Redactor", "redacted", "secrets_in"],
    "testing": ["assert_conforms"],
    "trainers.examples": ["tokenise"],
    "trainers.policy": ["per_token"],
    "trainers.trees": ["Example"],
}


@pytest.mark.parametrize("name", TOP_LEVEL.split())
def test_a_released_name_is_still_exported(name):
    assert name in tracegym.__all__
    assert callable(getattr(tracegym, name))


@pytest.mark.parametrize("module", DEEP)
def test_a_released_deep_import_still_resolves(module):
    found = import_module(f"tracegym.{module}")
    assert [name for name in DEEP[module] if not hasattr(found, name)] == []


@pytest.mark.parametrize("kind", ["adapter", "format", "model", "recorder"])
def test_a_released_scaffold_still_conforms(kind):
    report = assert_conforms(f"{RELEASED / kind}.py:Old{kind.title()}", kind=kind)
    assert {check.status for check in report.checks} == {"passed"}
