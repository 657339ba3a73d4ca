"""A chat message in the one form that every framework's messages are brought to."""

from typing import Any, Literal

from tracegym.core.noun import Noun

Role = Literal["system", "user", "assistant", "tool"]

#: A tool as OpenAI describes it: {"type": "function", "function": {"name", "description", "parameters"}}.
ToolSchema = dict[str, Any]


class ToolCall(Noun):
    """One call that a model asked for. `arguments` is the raw text, which need not be valid JSON."""

    id: str = ""
    name: str
    arguments: str = "{}"


class Message(Noun):
    """Text parts are joined into `content`, which is None on a turn that only calls tools."""

    role: Role
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    name: str | None = None
    #: Content parts that are not text (images, audio, files), as they were sent.
    attachments: list[dict[str, Any]] = []
