"""`list_plugins` and `check_plugin`."""

from typing import Any

from tracegym.core.registry import KINDS, registry
from tracegym.testing import Report, check


def list_plugins() -> list[dict[str, str]]:
    """Each plugin's kind, name, package and summary. None is imported.

    An entry point that failed to import has the kind `broken`, and the cause as its summary.
    """
    rows = [
        (kind, name, entry.package, entry.summary)
        for kind in KINDS
        for name, entry in registry().entries(kind).items()
    ]
    for who, why in registry().broken.items():
        name, _, package = who.removesuffix(")").rpartition(" (")
        rows.append(("broken", name, package, f"It failed to load: {why}"))
    return [dict(zip(("kind", "name", "package", "summary"), row, strict=True)) for row in rows]


def check_plugin(plugin: Any, kind: str | None = None, **options: Any) -> Report:
    """Check a name, `name:argument`, `module:attribute`, `file.py:attribute` or an object.

    `options` are the flags of `tracegym plugins check`. A failed check is in the report, and raises nothing.
    """
    return check(plugin, kind, **options)
