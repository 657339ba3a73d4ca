"""Ties a Strands run that resumes to the one that was interrupted.

An interrupt's id is made from its name, and many runs share it. Each message has an id of its own, which a
session keeps, so a pause is known by the messages that it stopped after.
"""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from strands import Agent

from tracegym.core.trajectory import digest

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
