"""Record agents, train a small model on the traces, and swap it back in.

Each name below is imported when it is first used, so `import tracegym` costs almost nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracegym.app.loading import load as load
    from tracegym.app.recording import episode as episode
    from tracegym.app.recording import record as record
    from tracegym.recorders.store import Store as Store

__version__ = "0.1.0"

_HOMES = {
    "app.loading": ["load"],
    "app.recording": ["episode", "record"],
    "app.running": ["collect", "evaluate"],
    "app.training": ["train_grpo", "train_sft"],
    "app.demo": ["demo"],
    "app.plugins": ["list_plugins"],
    "core.checkpoint": ["Checkpoint"],
    "core.evaluation": ["Evaluation"],
    "core.benchmark": ["Benchmark", "Environment"],
    "core.errors": ["InfraError", "InputError", "LimitError", "TracegymError", "TracegymWarning"],
    "core.hooks": ["Lazy", "hookimpl"],
    "core.message": ["Message", "ToolCall"],
    "core.step": ["Request", "Sampling", "Step"],
    "core.task": ["Task"],
    "core.trajectory": ["Score", "ToolResult", "Trajectory"],
    "recorders.store": ["Store"],
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'tracegym' has no attribute {name!r}")
    return getattr(import_module(f"tracegym.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
