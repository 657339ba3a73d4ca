"""Records a Strands agent, Graph or Swarm, in place.

Hooks do not say how a run failed, and middleware sees a request before Strands has finished changing it and
a reply after its arguments were parsed. So `stream_async`, through which every run goes, and the model's
`stream` are watched on the objects themselves. No step is read from `agent.messages`: it is trimmed.

An interrupt's id is made from its name, and many runs share it. Each message has an id of its own, which a
session keeps, so a pause is known by the messages that it stopped after.
"""

import uuid
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel
from strands import Agent
from strands.agent import AgentResult
from strands.hooks import AfterToolCallEvent, AfterToolsEvent, HookOrder
from strands.middleware import InvokeModelContext, InvokeModelStage
from strands.multiagent.base import MultiAgentBase, MultiAgentResult, Status
from strands.types.tools import AgentTool

from tracegym.adapters.recording.calls import calling_run, setting, watch
from tracegym.adapters.recording.episodes import digest
from tracegym.adapters.recording.reach import reachable, referred_to_by
from tracegym.adapters.recording.runs import Run, current_run, enclosing, guarded, standing_down
from tracegym.adapters.recording.stores import place_of
from tracegym.adapters.recording.values import json_text
from tracegym.adapters.strands import clients
from tracegym.adapters.strands.clients import watch_client
from tracegym.adapters.strands.conversion import task_in, text_of
from tracegym.core.episode import Sink
from tracegym.core.errors import InputError
from tracegym.core.trajectory import ToolResult

#: For a graph or swarm that paused before any message, and has no session.
_marks: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def is_resumption(prompt: Any) -> bool:
    blocks = prompt if isinstance(prompt, list) else [prompt]
    return any(
        isinstance(each, dict) and each.keys() & {"interruptResponse", "checkpointResume"} for each in blocks
    )


def key_of(agent: Any) -> str:
    """The same when the agent pauses and when it, or one restored from its session, is resumed."""
    if isinstance(agent, Agent):
        marks = list(_message_ids(agent.messages[-1:])) or [agent.session_id, agent.agent_id]
    else:
        marks = []
        with suppress(NotImplementedError):  # a user's own orchestrator
            marks = sorted(set(_message_ids(agent.serialize_state().get("_internal_state"))))
        if session := getattr(getattr(agent, "session_manager", None), "session_id", None):
            marks = marks or [session, agent.id]
    return f"strands:{digest(marks or _marks.setdefault(agent, uuid.uuid4().hex))[:32]}"


def _message_ids(state: Any) -> Iterator[str]:
    if isinstance(state, Mapping) and "tracking_id" in state:
        yield str(state["tracking_id"])
    elif isinstance(state, Mapping | list):
        for each in state.values() if isinstance(state, Mapping) else state:
            yield from _message_ids(each)


def record(agent: Any, sink: Sink) -> Any:
    if not isinstance(agent, Agent | MultiAgentBase):
        raise InputError(
            f"Cannot record a {type(agent).__name__}. Pass a Strands Agent, Swarm or built Graph."
        )
    _watch_runs(agent).sinks.setdefault(place_of(sink), sink)
    return agent


def _held_by(part: Any) -> Iterable[Any]:
    if isinstance(part, Agent):
        return list(part.tool_registry.registry.values())
    values = list(getattr(part, "__dict__", {}).values())
    if isinstance(part, AgentTool):
        return [*values, *(each for value in values for each in referred_to_by(value))]
    return [*values, *(getattr(node, "executor", None) for node in getattr(part, "nodes", {}).values())]


def _watch_runs(agent: Any) -> "_Runs":
    fresh = _Runs()
    runs = watch(agent, "stream_async", fresh, stream=True)
    assert isinstance(runs, _Runs)
    if runs is fresh and isinstance(agent, Agent):
        watch(agent, "structured_output_async", runs, stream=False)
        agent.add_middleware(InvokeModelStage.Input, _watch_chosen_model)
        # Last, because other hooks may rewrite the result.
        agent.hooks.add_callback(AfterToolCallEvent, _add_tool_result, order=HookOrder.SDK_LAST)
        agent.hooks.add_callback(AfterToolsEvent, _add_refusals, order=HookOrder.SDK_LAST)
        clients.watch_verdicts(agent)
    elif runs is fresh:  # a user's own orchestrator need not stream
        watch(agent, "invoke_async", runs, stream=False)
    return runs


def _watch_chosen_model(context: InvokeModelContext) -> InvokeModelContext:
    """A router picks the model for each call."""
    with guarded(f"the model of {context.agent.name}"):
        watch_client(context.model)
    return context


class _Runs:
    """Begins the runs of one agent. A sub-agent has no sinks, and is recorded only within a run."""

    def __init__(self) -> None:
        self.sinks: dict[Hashable, Sink] = {}

    def __call__(self, agent: Any, arguments: dict[str, Any]) -> "_RunWatcher | None":
        within = enclosing()
        if standing_down() or not (self.sinks or isinstance(within, Run)):
            return None
        given = arguments.get("prompt", arguments.get("task"))
        resumes = is_resumption(given)
        task = None if resumes else task_in(given)
        run = Run(within, list(self.sinks.values()), task, getattr(agent, "name", ""))
        if resumes and run.root is run:
            with guarded("a resumption"):
                run.resume([key_of(agent)])
        run.begin()
        with guarded(f"the parts of {type(agent).__name__}"):  # they may have changed since the last run
            if isinstance(agent, Agent):
                watch_client(agent.model)
            for part in reachable(agent, (Agent, MultiAgentBase, AgentTool), _held_by):
                if not isinstance(part, AgentTool):
                    _watch_runs(part)
        return _RunWatcher(run, agent)


class _RunWatcher:
    def __init__(self, run: Run, agent: Any) -> None:
        self._run, self._agent = run, agent

    def inside(self) -> Any:
        return setting(current_run, self._run)

    def see(self, item: Any) -> None:
        # Deltas carry the user's invocation state, which may have a "result" of its own.
        result = item.get("result") if isinstance(item, dict) and "delta" not in item else item
        if isinstance(result, AgentResult):
            clients.release(self._run)
            self._end_agent(result)
        elif isinstance(result, MultiAgentResult):
            self._end_team(result)
        elif isinstance(result, BaseModel):
            self._run.end(answer=result.model_dump_json())

    def close(self, error: BaseException | None) -> None:
        clients.release(self._run)
        self._run.close(error)

    def _pause(self, cause: str) -> None:
        with guarded("a pause"):
            self._run.wait_for([key_of(self._agent)])
        self._run.end("paused", error=cause)

    def _end_agent(self, result: AgentResult) -> None:
        cause = f"Strands stopped the run: {result.stop_reason}."
        if result.stop_reason in ("interrupt", "checkpoint"):
            self._pause(cause)
        elif result.stop_reason == "cancelled":
            self._run.end("interrupted", error=cause)
        elif result.stop_reason.startswith("limit_"):
            self._run.end("truncated", error=cause)
        else:
            self._run.end(answer=_answer_of(result))

    def _end_team(self, result: MultiAgentResult) -> None:
        if result.status is Status.INTERRUPTED:
            self._pause("Strands stopped the run: interrupt.")
        elif result.status is Status.FAILED:
            failed = [
                f"{name}: {node}" for name, node in result.results.items() if node.status is Status.FAILED
            ]
            self._run.end("agent_error", error="; ".join(failed) or "Strands reports that the run failed.")
        else:
            self._run.end(answer=_answer_of(result))


def _answer_of(result: Any) -> str | None:
    """The answer of a Graph or Swarm is that of the last node to run."""
    if isinstance(result, MultiAgentResult):
        order = getattr(result, "execution_order", None) or getattr(result, "node_history", [])
        names = [node.node_id for node in order if node.node_id in result.results] or list(result.results)
        return _answer_of(result.results[names[-1]].result) if names else None
    if not isinstance(result, AgentResult):
        return None
    if result.structured_output is not None:
        return result.structured_output.model_dump_json()
    return str(result).removesuffix("\n")


def _add_tool_result(event: AfterToolCallEvent) -> None:
    with guarded("a tool result"):
        if run := calling_run():
            result = ToolResult(
                call_id=event.tool_use["toolUseId"],
                name=event.tool_use["name"],
                arguments=json_text(event.tool_use["input"]),
                content=text_of(event.result["content"]),
                is_error=event.result["status"] == "error",
                agent=event.agent.name,
                seconds=event.duration,
            )
            run.episode.add_tool_result(result)


def _add_refusals(event: AfterToolsEvent) -> None:
    """Errors that no tool's hook is told of: an invalid name, or a whole turn's calls that were cancelled."""
    with guarded("a tool result"):
        told = [block["toolResult"] for block in event.message["content"] if "toolResult" in block]
        failed = [each for each in told if each["status"] == "error"]
        if not (failed and (run := calling_run())):
            return
        so_far, name = run.episode.trajectory, event.agent.name
        steps = [each for each in so_far.steps if each.agent == name and each.finish_reason != "rejected"]
        for each in failed:
            id = each["toolUseId"]
            # By count, since some servers use one id again and again.
            calls = [call for step in steps for call in step.output.tool_calls if call.id == id]
            if len(calls) > sum(
                (result.agent, result.call_id) == (name, id) for result in so_far.tool_results
            ):
                result = ToolResult(
                    call_id=id,
                    name=calls[-1].name,
                    arguments=calls[-1].arguments,
                    content=text_of(each["content"]),
                    is_error=True,
                    agent=name,
                )
                run.episode.add_tool_result(result)
