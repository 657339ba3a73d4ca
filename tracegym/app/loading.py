"""Any model, as a framework's own model object."""

from typing import Any

from tracegym.core.specs import ModelSpec, open_adapter, open_model


def load(model: ModelSpec, framework: str = "langchain") -> Any:
    """A checkpoint folder or any model spec, ready to pass to a "langchain", "autogen" or "strands" agent."""
    return open_adapter(framework).model(open_model(model))
