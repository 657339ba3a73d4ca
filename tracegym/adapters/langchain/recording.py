"""Records a LangChain agent or LangGraph graph through a callback handler."""

from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable, RunnableBinding, ensure_config
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent, GraphResumeEvent
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.pregel import Pregel

from tracegym.adapters.langchain.conversion import answer_in, request_of, task_in
from tracegym.adapters.langchain.pauses import PAUSED
from tracegym.adapters.langchain.tree import Span, Tree
from tracegym.adapters.runs import Run, enclosing, guarded, run_finders, standing_down
from tracegym.adapters.values import json_text
from tracegym.core.episode import Sink
from tracegym.core.errors import InputError
from tracegym.core.message import ToolCall

#: Unfinished spans, shared by all handlers. Several hear each event when an agent is recorded twice or runs
#: inside another recorded agent: the first to hear it records it.
_spans: dict[UUID, Span] = {}


def record(agent: Any, sink: Sink) -> Any:
    if not isinstance(agent, Runnable):
        remedy = "Call its compile() first." if hasattr(agent, "compile") else "Pass an agent or a graph."
        raise InputError(f"Cannot record a {type(agent).__name__}: it cannot be run. {remedy}")
    run_finders.add(_calling_run)
    handler = _Handler(sink)
    if isinstance(agent, Pregel):
        saver = agent.checkpointer
        edits = [_EditedStates(saver)] if isinstance(saver, BaseCheckpointSaver) else []
        return agent.with_config(callbacks=[handler, *edits])
    # On anything else with_config would replace the callbacks that it has or inherits.
    return RunnableBinding(bound=agent, config_factories=[lambda _: {"callbacks": [handler]}])


def _calling_run() -> Run | None:
    """The run whose node or tool is executing, so that another framework's agent can join it."""
    parent = getattr(ensure_config().get("callbacks"), "parent_run_id", None)
    span = _spans.get(parent) if parent else None
    return span.tree.run if span else None


def _tree_of(run_id: UUID | None) -> Tree | None:
    """The tree that has this root."""
    span = _spans.get(run_id) if run_id else None
    return span.tree if span and span.tree.root == run_id else None


class _EditedStates(GraphCallbackHandler):
    """Finds the pause behind `update_state`. Not inline: an async checkpointer answers only other threads."""

    ignore_agent = ignore_chain = ignore_chat_model = ignore_custom_event = True
    ignore_llm = ignore_retriever = ignore_retry = True

    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        self._saver = saver

    def __deepcopy__(self, memo: Any) -> "_EditedStates":
        return self

    def on_resume(self, event: GraphResumeEvent) -> None:
        if tree := _tree_of(event.run_id):
            with guarded("a resumption"):
                tree.pauses.resume_before_edits(event, self._saver)


class _Handler(GraphCallbackHandler):
    # In the caller's context and in order, which a thread pool would not keep.
    run_inline = True

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def __deepcopy__(self, memo: Any) -> "_Handler":
        return self

    def _open(self, event: dict[str, Any], inputs: Any = None) -> Span | None:
        """The new span, or None if another handler has it. One whose parent is unknown begins a run."""
        run_id, metadata = event["run_id"], event.get("metadata") or {}
        if known := _spans.get(run_id):
            known.tree.run.also_write_to(self._sink)
            return None
        if parent := _spans.get(event.get("parent_run_id") or run_id):
            tree = parent.tree
            tree.run.also_write_to(self._sink)
            if event["parent_run_id"] == tree.root:
                tree.pauses.node_started(metadata)
        elif standing_down():
            return None
        else:
            task = None
            with guarded("the input of a run"):
                task = task_in(inputs)
            tree = Tree(Run(enclosing(), [self._sink], task), run_id, metadata)
        tree.spans.add(run_id)
        span = _spans[run_id] = Span(tree, metadata, heard_by=self)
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
        if tree.pauses.close(error):
            tree.run.end("paused", error=PAUSED)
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

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **event: Any) -> None:
        if span := _spans.pop(run_id, None):
            if isinstance(error, GraphInterrupt) and event.get("parent_run_id") == span.tree.root:
                span.tree.pauses.node_interrupted(span.metadata)
            self._close(span, run_id, error=error)

    on_llm_error = on_retriever_error = on_chain_error

    def on_retriever_start(self, serialized: Any, query: str, **event: Any) -> None:
        self.on_chain_start(serialized, query, **event)

    def on_retriever_end(self, documents: Any, **event: Any) -> None:
        self.on_chain_end(documents, **event)

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        if tree := _tree_of(event.run_id):
            tree.pauses.graph_interrupted(event)

    def on_resume(self, event: GraphResumeEvent) -> None:
        if tree := _tree_of(event.run_id):
            with guarded("a resumption"):
                tree.pauses.graph_resumed(event)

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **event: Any) -> None:
        with guarded("a model call"):
            if span := self._open(event, messages[0]):
                span.tree.run.begin()
                # ChatAnthropic reports its own stop sequences only here.
                stop = ((serialized or {}).get("kwargs") or {}).get("stop_sequences")
                given = dict(event.get("invocation_params") or {})
                given["stop"] = given.get("stop") or stop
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
                span.tree.run.begin()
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
