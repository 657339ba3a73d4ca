"""Records an AutoGen agent or team, in place.

AutoGen has no callbacks, and its log events leave out tools when streaming and all of a custom client's
calls. So the methods that start a run, and those of each model client, are watched on the objects themselves.
"""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from autogen_agentchat.base import ChatAgent, Response, TaskResult, Team
from autogen_agentchat.messages import (
    StructuredMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from autogen_core.models import ChatCompletionClient
from autogen_core.tools import BaseTool, Workbench

from tracegym.adapters.autogen.clients import watch_client
from tracegym.adapters.autogen.conversion import last_answer, task_in
from tracegym.adapters.autogen.pauses import is_pause, pause, resume_or_begin
from tracegym.adapters.recording.reach import attributes_of, held_by_tool, reachable
from tracegym.adapters.recording.runs import AgentRun, enclosing, fail_safe
from tracegym.adapters.recording.values import answer_of
from tracegym.adapters.recording.watching import RunStarter, RunWatcher, watch
from tracegym.core.episode import Sink
from tracegym.core.errors import InputError
from tracegym.core.trajectory import ToolResult

#: An event passes through every agent and team above its source, and is recorded by the first.
_recorded_events: WeakKeyDictionary[AgentRun, set[str]] = WeakKeyDictionary()


def record(agent: Any, sink: Sink) -> Any:
    if not isinstance(agent, ChatAgent | Team):
        raise InputError(f"Cannot record a {type(agent).__name__}. Pass an AutoGen agent or team.")
    _watch_runs(agent).write_to(sink)
    _watch_parts(agent)
    return agent


def _held_by(part: Any) -> Iterable[Any]:
    """Teams and agents keep their parts private, so they are found by type and never by name."""
    return held_by_tool(part) if isinstance(part, BaseTool) else attributes_of(part)


def _watch_parts(agent: Any) -> list["_RunStarter"]:
    members = []
    for part in reachable(agent, (ChatAgent, Team, ChatCompletionClient, BaseTool, Workbench), _held_by):
        if isinstance(part, ChatCompletionClient):
            watch_client(part)
        elif isinstance(part, ChatAgent | Team) and part is not agent:
            members.append(_watch_runs(part))
    return members


def _watch_runs(agent: Any) -> "_RunStarter":
    runs = watch(agent, "run", _RunStarter(), stream=False)
    assert isinstance(runs, _RunStarter)
    for name in ("run_stream", "on_messages", "on_messages_stream"):
        if hasattr(agent, name):
            watch(agent, name, runs, stream=name.endswith("_stream"))
    return runs


class _RunStarter(RunStarter):
    """Begins the runs of one agent or team."""

    def __init__(self) -> None:
        super().__init__()
        #: A runtime that the user started does not pass the team's context on to its members.
        self.team_run: AgentRun | None = None

    def __call__(self, agent: Any, arguments: dict[str, Any]) -> "_RunWatcher | None":
        within = enclosing()
        if not isinstance(within, AgentRun) and self.team_run and not self.team_run.finished:
            within = self.team_run
        if not self.records(within):
            return None
        given = arguments.get("task") or arguments.get("0") or arguments.get("messages")
        run = AgentRun(within, self.sinks, task_in(given), agent.name)
        if run.root is run:
            with fail_safe("a resumption"):
                resume_or_begin(run, agent)
            run.begin()
        if not (isinstance(within, AgentRun) and within.agent == agent.name):
            with fail_safe(f"the parts of {agent.name}"):  # they may have changed since the last run
                for member in _watch_parts(agent):
                    if not getattr(agent, "_embedded_runtime", True):
                        member.team_run = run
        return _RunWatcher(run, agent)


class _RunWatcher(RunWatcher):
    def __init__(self, run: AgentRun, agent: Any) -> None:
        super().__init__(run, agent)
        self._arguments: dict[tuple[str, str], str] = {}

    def see(self, item: Any) -> None:
        if isinstance(item, Response):
            for event in item.inner_messages or []:
                self.see(event)
            self._end([item.chat_message])
        elif isinstance(item, TaskResult):
            self._end(item.messages)
        elif isinstance(item, ToolCallRequestEvent):
            self._arguments |= {(item.source, call.id): call.arguments for call in item.content}
        elif isinstance(item, ToolCallExecutionEvent):
            self._add_results(item)

    def _add_results(self, event: ToolCallExecutionEvent) -> None:
        recorded = _recorded_events.setdefault(self._run.root, set())
        if event.id in recorded:
            return
        recorded.add(event.id)
        for each in event.content:
            result = ToolResult(
                call_id=each.call_id,
                name=each.name,
                arguments=self._arguments.get((event.source, each.call_id), "{}"),
                content=each.content,
                is_error=bool(each.is_error),
                agent=event.source,
            )
            self._run.episode.add_tool_result(result)

    def _end(self, messages: Sequence[Any]) -> None:
        last = last_answer([each for each in messages if getattr(each, "source", None) != "user"])
        if last and is_pause(self._agent, last):
            if self._run.root is self._run and not self._run.finished:
                with fail_safe("a pause"):
                    pause(self._run, self._agent, last)
            self._run.end("paused", error="Handed off to the user.")
        elif isinstance(last, StructuredMessage):  # whose text may be a sentence made from it
            self._run.end(answer=answer_of(last.content))
        else:
            self._run.end(answer=last.to_text() if last else None)
