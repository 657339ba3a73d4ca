"""Records an AutoGen agent or team, in place.

AutoGen has no callbacks, and its log events leave out tools when streaming and all of a custom client's
calls. So the methods that start a run, and those of each model client, are watched on the objects themselves.

`save_state` would run the user's code and start a team's members, so the state is read from private
attributes, and only here.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, Response, TaskResult, Team
from autogen_agentchat.messages import (
    BaseChatMessage,
    HandoffMessage,
    StopMessage,
    StructuredMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)
from autogen_core.models import ChatCompletionClient, FunctionExecutionResultMessage
from autogen_core.tools import BaseTool, Workbench

from tracegym.adapters.autogen.clients import watch_client
from tracegym.adapters.autogen.conversion import task_in
from tracegym.adapters.recording.calls import setting, watch
from tracegym.adapters.recording.episodes import digest
from tracegym.adapters.recording.reach import reachable, referred_to_by
from tracegym.adapters.recording.runs import Run, current_run, enclosing, guarded, standing_down
from tracegym.adapters.recording.stores import place_of
from tracegym.adapters.recording.values import answer_of, json_value
from tracegym.core.episode import Sink
from tracegym.core.errors import InputError
from tracegym.core.trajectory import ToolResult

#: The key of the handoff that each object's last run ended with.
_last: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
#: An event passes through every agent and team above its source, and is recorded by the first.
_recorded_events: WeakKeyDictionary[Run, set[str]] = WeakKeyDictionary()


def is_pause(agent: Any, message: BaseChatMessage) -> bool:
    """A handoff to the user, or to anyone else who is not in the team."""
    if not isinstance(message, HandoffMessage):
        return False
    return message.target == "user" or message.target not in getattr(
        agent, "_participant_names", [message.target]
    )


def wait(run: Run, agent: Any, handoff: BaseChatMessage) -> None:
    if history := _history_key(agent):
        # A lone agent's state has no id in it, and two may be equal. The object or the task tells them apart.
        keys = [f"{history}#{handoff.id}", *_named(history, run), history]
    else:
        keys = [f"autogen:{handoff.id}"]
        if not isinstance(agent, Team):
            for name in ("on_reset", "load_state"):
                watch(agent, name, _forget, stream=False)
    run.wait_for(keys)
    _last[agent] = keys[0]


def begin(run: Run, agent: Any) -> None:
    """Resume the pause that the agent is in. If it has been reset, its last pause will never be resumed."""
    last = _last.get(agent)
    if isinstance(agent, Team):
        keys = [f"autogen:{each.id}" for each in _last_said(agent) if is_pause(agent, each)]
    elif history := _history_key(agent):
        own = [last] if last and last.startswith(history) else []
        keys = [*_named(history, run), *own, history]
    else:
        keys = [last] if last and "#" not in last else []
    if not run.resume(keys):
        _last.pop(agent, None)
        run.begin(abandons=last)


def _forget(agent: Any, arguments: dict[str, Any]) -> None:
    _last.pop(agent, None)


def _named(history: str, run: Run) -> list[str]:
    return [f"{history}#task:{run.block.name}"] if run.block and run.block.name else []


def _last_said(team: Any) -> list[BaseChatMessage]:
    """The last chat message of a team's thread, if it has one."""
    for id, member in getattr(getattr(team, "_runtime", None), "_instantiated_agents", {}).items():
        if (id.type, id.key) == (team._group_chat_manager_topic_type, team._team_id):
            return [each for each in member._message_thread if isinstance(each, BaseChatMessage)][-1:]
    return []


def _history_key(agent: Any) -> str | None:
    """For an AssistantAgent whose history ends with a handoff to the user."""
    messages = agent.model_context._messages if isinstance(agent, AssistantAgent) else None
    if not messages or not isinstance(messages[-1], FunctionExecutionResultMessage):
        return None
    handoffs = [agent._handoffs[each.name] for each in messages[-1].content if each.name in agent._handoffs]
    if not handoffs or handoffs[0].target != "user":
        return None
    return f"autogen:{digest([agent.name, json_value(messages)])[:32]}"


def record(agent: Any, sink: Sink) -> Any:
    if not isinstance(agent, ChatAgent | Team):
        raise InputError(f"Cannot record a {type(agent).__name__}. Pass an AutoGen agent or team.")
    _watch_runs(agent).sinks.setdefault(place_of(sink), sink)
    _watch_parts(agent)
    return agent


def _held_by(part: Any) -> Iterable[Any]:
    """Teams and agents keep their parts private, so they are found by type and never by name."""
    values = list(getattr(part, "__dict__", {}).values())
    if isinstance(part, BaseTool):
        return [*values, *(each for value in values for each in referred_to_by(value))]
    return values


def _watch_parts(agent: Any) -> list["_Runs"]:
    members = []
    for part in reachable(agent, (ChatAgent, Team, ChatCompletionClient, BaseTool, Workbench), _held_by):
        if isinstance(part, ChatCompletionClient):
            watch_client(part)
        elif isinstance(part, ChatAgent | Team) and part is not agent:
            members.append(_watch_runs(part))
    return members


def _watch_runs(agent: Any) -> "_Runs":
    runs = watch(agent, "run", _Runs(), stream=False)
    assert isinstance(runs, _Runs)
    for name in ("run_stream", "on_messages", "on_messages_stream"):
        if hasattr(agent, name):
            watch(agent, name, runs, stream=name.endswith("_stream"))
    return runs


class _Runs:
    """Begins the runs of one agent or team. A member has no sinks, and is recorded only within a run."""

    def __init__(self) -> None:
        self.sinks: dict[Hashable, Sink] = {}
        #: A runtime that the user started does not pass the team's context on to its members.
        self.team_run: Run | None = None

    def __call__(self, agent: Any, arguments: dict[str, Any]) -> "_RunWatcher | None":
        within = enclosing()
        if not isinstance(within, Run) and self.team_run and not self.team_run.finished:
            within = self.team_run
        if standing_down() or not (self.sinks or isinstance(within, Run)):
            return None
        given = arguments.get("task") or arguments.get("0") or arguments.get("messages")
        run = Run(within, list(self.sinks.values()), task_in(given), agent.name)
        if run.root is run:
            with guarded("a resumption"):
                begin(run, agent)
            run.begin()
        if not (isinstance(within, Run) and within.agent == agent.name):
            with guarded(f"the parts of {agent.name}"):  # they may have changed since the last run
                for member in _watch_parts(agent):
                    if not getattr(agent, "_embedded_runtime", True):
                        member.team_run = run
        return _RunWatcher(run, agent)


class _RunWatcher:
    def __init__(self, run: Run, agent: Any) -> None:
        self._run, self._agent = run, agent
        self._arguments: dict[tuple[str, str], str] = {}

    def inside(self) -> Any:
        return setting(current_run, self._run)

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

    def close(self, error: BaseException | None) -> None:
        self._run.close(error)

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
        said = [each for each in messages if isinstance(each, BaseChatMessage) and each.source != "user"]
        # A GraphFlow signs off with a StopMessage of its own.
        said = [each for each in said if not isinstance(each, StopMessage)] or said
        last = said[-1] if said else None
        if last and is_pause(self._agent, last):
            if self._run.root is self._run and not self._run.finished:
                with guarded("a pause"):
                    wait(self._run, self._agent, last)
            self._run.end("paused", error="Handed off to the user.")
        elif isinstance(last, StructuredMessage):  # whose text may be a sentence made from it
            self._run.end(answer=answer_of(last.content))
        else:
            self._run.end(answer=last.to_text() if last else None)
