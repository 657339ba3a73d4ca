"""Records a LangChain agent or LangGraph graph through a callback handler."""

from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable, RunnableBinding, ensure_config
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.pregel import Pregel

from tracegym.adapters.langchain.conversion import answer_in, request_of, task_in
from tracegym.adapters.langchain.tree import Span, Tree
from tracegym.adapters.runs import Run, enclosing, guarded, run_finders
from tracegym.adapters.values import json_text
from tracegym.core.episode import Sink
from tracegym.core.errors import InputError
from tracegym.core.message import ToolCall

#: Unfinished spans, shared by all handlers. Several hear each event when an agent is recorded twice or runs
#: inside another recorded agent: the first to hear it records it.
_spans: dict[UUID, Span] = {}
_PAUSED = "The graph was interrupted, and waits to be resumed."


def record(agent: Any, sink: Sink) -> Any:
    if not isinstance(agent, Runnable):
        remedy = "Call its compile() first." if hasattr(agent, "compile") else "Pass an agent or a graph."
        raise InputError(f"Cannot record a {type(agent).__name__}: it cannot be run. {remedy}")
    run_finders.add(_calling_run)
    handler = _Handler(sink)
    if isinstance(agent, Pregel):
        return agent.with_config(callbacks=[handler])
    # On anything else with_config would replace the callbacks that it has or inherits.
    return RunnableBinding(bound=agent, config_factories=[lambda _: {"callbacks": [handler]}])


def _calling_run() -> Run | None:
    """The run whose node or tool is executing, so that another framework's agent can join it."""
    parent = getattr(ensure_config().get("callbacks"), "parent_run_id", None)
    span = _spans.get(parent) if parent else None
    return span.tree.run if span else None


class _Handler(GraphCallbackHandler):
    # In the caller's context and in order, which a thread pool would not keep.
    run_inline = True

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def __deepcopy__(self, memo: Any) -> "_Handler":
        return self

    def _open(self, event: dict[str, Any], inputs: Any = None) -> Span | None:
        """The new span, or None if another handler has it. One whose parent is unknown begins a run."""
        run_id = event["run_id"]
        if known := _spans.get(run_id):
            known.tree.run.episode.also_write_to(self._sink)
            return None
        if parent := _spans.get(event.get("parent_run_id") or run_id):
            tree = parent.tree
            tree.run.episode.also_write_to(self._sink)
        else:
            task = None
            with guarded("the input of a run"):
                task = task_in(inputs)
            tree = Tree(Run(enclosing(), [self._sink], task), run_id)
        tree.spans.add(run_id)
        span = _spans[run_id] = Span(tree, event.get("metadata") or {}, heard_by=self)
        return span

    def _close(
        self, span: Span, run_id: UUID, output: Any = None, error: BaseException | None = None
    ) -> None:
        tree = span.tree
        tree.spans.discard(run_id)
        if run_id != tree.root:
            return
        for left in list(tree.spans):  # a cancelled span may never report its end
            _spans.pop(left, None)
        tree.flush()
        if tree.paused or (isinstance(error, GraphBubbleUp) and not isinstance(error, ParentCommand)):
            tree.run.end("paused", error=_PAUSED)
        elif error is not None and not isinstance(error, ParentCommand):
            tree.run.close(error)
        else:
            answer = None
            with guarded("the answer of a run"):
                answer = answer_in(output)
            tree.run.end(answer=answer)

    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        with guarded("the start of a run"):
            self._open(event, inputs)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        if span := _spans.pop(run_id, None):
            with guarded("a tool result"):
                span.tree.node_returned(span, outputs)
            self._close(span, run_id, outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if span := _spans.pop(run_id, None):
            self._close(span, run_id, error=error)

    on_llm_error = on_retriever_error = on_chain_error

    def on_retriever_start(self, serialized: Any, query: str, **event: Any) -> None:
        self.on_chain_start(serialized, query, **event)

    def on_retriever_end(self, documents: Any, **event: Any) -> None:
        self.on_chain_end(documents, **event)

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        if event.run_id and (span := _spans.get(event.run_id)) and span.tree.root == event.run_id:
            span.tree.paused = True

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **event: Any) -> None:
        with guarded("a model call"):
            if span := self._open(event, messages[0]):
                given = event.get("invocation_params") or {}
                names = (span.metadata.get("ls_model_name"), given.get("model"), given.get("_type"))
                span.model = str(next(filter(None, names), ""))
                span.request = request_of(messages[0], given, span.metadata)

    def on_llm_start(self, serialized: Any, prompts: list[str], **event: Any) -> None:
        self.on_chat_model_start(serialized, [[HumanMessage(prompts[0])]], **event)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        span, message = _spans.get(run_id), getattr(chunk, "message", None)
        if span is None or span.heard_by is not self:
            return
        for piece in getattr(message, "tool_call_chunks", []):
            index = piece.get("id") if piece.get("index") is None else piece["index"]
            span.pieces.setdefault(index, (piece.get("id") or "", []))[1].append(piece.get("args") or "")

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if span := _spans.pop(run_id, None):
            text = None
            with guarded("a model call"):
                text = span.tree.add_step(span, response) if span.request else None
            self._close(span, run_id, text)

    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> None:
        with guarded("a tool call"):
            if span := self._open(event, input_str):
                arguments = input_str if event.get("inputs") is None else json_text(event["inputs"])
                call = ToolCall(
                    id=event.get("tool_call_id") or "", name=serialized["name"], arguments=arguments
                )
                span.tree.tool_started(span, call)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if span := _spans.pop(run_id, None):
            with guarded("a tool result"):
                span.tree.tool_returned(span, output)
            self._close(span, run_id, output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if span := _spans.pop(run_id, None):
            if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
                with guarded("a tool result"):
                    span.tree.tool_raised(span, error)
            self._close(span, run_id, error=error)
