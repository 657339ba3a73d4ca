"""What is installed."""

from tracegym.core.registry import KINDS, registry


def list_plugins() -> list[dict[str, str]]:
    """Each plugin's kind, name, package and summary. None is imported."""
    return [
        {"kind": kind, "name": name, "package": entry.package, "summary": entry.summary}
        for kind in KINDS
        for name, entry in registry().entries(kind).items()
    ]
