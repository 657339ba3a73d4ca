"""Ties an AutoGen run that resumes to the one that handed off to the user.

`save_state` would run the user's code and start a team's members, so the state is read from private
attributes, and only here.
"""

from typing import Any
from weakref import WeakKeyDictionary

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import Team
from autogen_agentchat.messages import (
    BaseChatMessage,
    HandoffMessage,
)
from autogen_core.models import FunctionExecutionResultMessage

from tracegym.adapters.recording.runs import AgentRun
from tracegym.adapters.recording.values import json_value
from tracegym.adapters.recording.watching import watch
from tracegym.core.trajectory import digest

#: The key of the handoff that each object's last run ended with.
_last: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def is_pause(agent: Any, message: BaseChatMessage) -> bool:
    """A handoff to the user, or to anyone else who is not in the team."""
    if not isinstance(message, HandoffMessage):
        return False
    return message.target == "user" or message.target not in getattr(
        agent, "_participant_names", [message.target]
    )


def pause(run: AgentRun, agent: Any, handoff: BaseChatMessage) -> None:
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


def resume_or_begin(run: AgentRun, agent: Any) -> None:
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


def _named(history: str, run: AgentRun) -> list[str]:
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
