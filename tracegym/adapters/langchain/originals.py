"""Stops a graph that offers the model a wrapped tool and then runs the original.

A LangGraph graph names its tools twice, in `bind_tools` and in its ToolNode, and the guard sees only the
first. A wrapper that replays starts no callback, so a callback under its name comes from the original.
"""

from functools import cache
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from tracegym.core.context import current


class _Tripwire(BaseCallbackHandler):
    raise_error = run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_retriever = True

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **_: Any) -> None:
        if context := current():
            context._guard.refuse_original(serialized["name"])

    def get(self) -> "_Tripwire | None":
        """LangChain reads it as it would a context variable. Outside an episode it is not there."""
        return self if current() else None


@cache
def watch_for_originals() -> None:
    register_configure_hook(cast(Any, _Tripwire()), inheritable=True)
