"""OpenAI chat completions, the one wire format: bodies to nouns and back."""

import json
from collections.abc import Mapping
from typing import Any

from tracegym.core.message import Message, ToolCall
from tracegym.core.step import Request, Sampling, Step, Usage

_ROLES = {"developer": "system", "function": "tool"}


def read_message(body: Mapping[str, Any]) -> Message:
    """The canonical form of a message, however its sender spelt the content."""
    role, content, attachments = _ROLES.get(body["role"], body["role"]), body.get("content"), []
    if isinstance(content, list):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        attachments = [part for part in parts if part.get("type") != "text"]
        content = "".join(part["text"] for part in parts if part.get("type") == "text")
    calls = [_read_call(call) for call in body.get("tool_calls") or []]
    return Message(
        role=role,
        content=content or (None if calls else ""),
        reasoning=body.get("reasoning_content") or None,
        tool_calls=calls,
        tool_call_id=body.get("tool_call_id"),
        name=body.get("name"),
        attachments=attachments,
    )


def _read_call(call: Mapping[str, Any]) -> ToolCall:
    arguments = call["function"].get("arguments")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    return ToolCall(id=call.get("id") or "", name=call["function"]["name"], arguments=arguments)


def write_message(message: Message) -> dict[str, Any]:
    body: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.attachments:
        text = [{"type": "text", "text": message.content}] if message.content else []
        body["content"] = [*text, *message.attachments]
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return body | {key: value for key, value in optional.items() if value}


def read_sampling(body: Mapping[str, Any]) -> Sampling:
    stop = body.get("stop") or []
    return Sampling(
        **{name: body.get(name) for name in Sampling.model_fields if name not in ("max_tokens", "stop")},
        max_tokens=body.get("max_completion_tokens") or body.get("max_tokens"),
        stop=[stop] if isinstance(stop, str) else stop,
    )


def read_request(body: Mapping[str, Any]) -> Request:
    return Request(
        messages=[read_message(message) for message in body["messages"]],
        tools=body.get("tools") or [],
        tool_choice=body.get("tool_choice"),
        response_format=body.get("response_format"),
        sampling=read_sampling(body),
    )


def write_request(request: Request) -> dict[str, Any]:
    """A body without `model`, holding only the fields that were set."""
    optional = {
        "tools": request.tools,
        "tool_choice": request.tool_choice,
        "response_format": request.response_format,
    }
    return {
        "messages": [write_message(message) for message in request.messages],
        **{key: value for key, value in optional.items() if value},
        **request.sampling.model_dump(exclude_defaults=True),
    }


def read_response(request: Request, body: Mapping[str, Any], **fields: Any) -> Step:
    """The step in which a server's reply answers `request`. `fields` are the step's other fields."""
    choice, usage = body["choices"][0], body.get("usage")
    return Step.answering(
        request,
        read_message(choice["message"]),
        finish_reason=choice.get("finish_reason"),
        usage=Usage(**{name: usage.get(name) or 0 for name in Usage.model_fields}) if usage else None,
        **fields,
    )
