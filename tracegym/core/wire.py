"""OpenAI chat completions, the one wire format: bodies to nouns and back, and which requests are served."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from tracegym.core.errors import InfraError, InputError, LimitError, describe
from tracegym.core.message import Message, ToolCall, ToolSchema
from tracegym.core.trajectory import Request, Sampling, Step, Usage

_ROLES = {"developer": "system", "function": "tool"}
_HONOURED = {
    *("model", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("stream", "stream_options", "max_completion_tokens", *Sampling.model_fields),
}
#: Labels for a provider's billing, logs and caches. They ask nothing of the reply.
_LABELS = {
    *("user", "metadata", "safety_identifier", "service_tier", "store"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
#: The value at which a field asks for nothing.
_NEUTRAL = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "functions": [],
    "modalities": ["text"],
}
#: Of the fields that no noun checks.
_KINDS = {"model": str, "messages": list, "stream": bool, "stream_options": dict, "parallel_tool_calls": bool}
_SPELT = {str: "text", list: "a list", bool: "true or false", dict: "an object"}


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


def accept_request(body: Mapping[str, Any]) -> Request:
    """The request in a body, less the defaults that only some clients spell out.

    Raises InputError for a malformed body, and for a field that a `Request` cannot carry.
    """
    for field, value in body.items():
        if field not in _HONOURED and field not in _LABELS and value not in (None, _NEUTRAL.get(field)):
            raise InputError(
                f"tracegym cannot honour {field:.80}={value!r:.200} in a model request. Leave it out."
            )
    for field, kind in _KINDS.items():
        if body.get(field) is not None and not isinstance(body[field], kind):
            raise InputError(
                f"The model request is malformed ({field} is {body[field]!r:.80}). Send {_SPELT[kind]}."
            )
    try:
        request = read_request(body)
        tools = [_without_default_strict(tool) for tool in request.tools]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The model request is malformed ({_fault(error)}). Send an OpenAI chat completions body."
        ) from error
    return Request(
        messages=[_without_default_name(message) for message in request.messages],
        tools=tools,
        tool_choice=None if request.tool_choice == "auto" else request.tool_choice,
        response_format=None if request.response_format == {"type": "text"} else request.response_format,
        sampling=request.sampling,
    )


def _fault(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))} is {first['input']!r:.80}: {first['msg']}"
    return f"{error} is missing" if isinstance(error, KeyError) else describe(error)


def _without_default_strict(tool: ToolSchema) -> ToolSchema:
    if tool.get("type") != "function":
        raise ValueError(f"only function tools are served, not {tool.get('type')!r}")
    function = {key: value for key, value in tool["function"].items() if key != "strict" or value}
    if not isinstance(function["name"], str) or not isinstance(function.get("description") or "", str):
        raise ValueError("a tool's name and description must be text")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties") or {}, dict):
        raise ValueError(f"the parameters of {function['name']:.80} are not the JSON schema of an object")
    return {**tool, "function": function}


def _without_default_name(message: Message) -> Message:
    return message.model_copy(update={"name": None}) if message.name == message.role else message


def with_call_ids(step: Step) -> Step:
    """Strands drops a call that has no id."""
    calls = [
        call if call.id else call.model_copy(update={"id": f"call_{len(step.messages)}_{index}"})
        for index, call in enumerate(step.output.tool_calls)
    ]
    return step.model_copy(update={"output": step.output.model_copy(update={"tool_calls": calls})})


def write_response(step: Step, asked: Mapping[str, Any]) -> dict[str, Any]:
    """The reply to the body `asked`."""
    calls = with_call_ids(step).output.tool_calls
    if asked.get("parallel_tool_calls") is False:
        calls = calls[:1]
    finish = step.finish_reason or "stop"
    choice = {
        "index": 0,
        "message": write_message(step.output.model_copy(update={"tool_calls": calls})),
        "finish_reason": "tool_calls" if calls and finish == "stop" else finish,
    }
    usage = step.usage.model_dump() if step.usage else None
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": asked.get("model") or step.model,
        "choices": [choice],
        "usage": usage and {**usage, "total_tokens": sum(usage.values())},
    }


def write_stream(
    step: Step, asked: Mapping[str, Any], more: Mapping[str, Any] | None = None
) -> Iterator[str]:
    """The same reply as server-sent events, cut from the finished step. Each also has the fields `more`."""
    whole = {**write_response(step, asked), **(more or {})}
    (choice,), usage = whole.pop("choices"), whole.pop("usage")
    message = choice["message"]
    deltas = [
        {"role": "assistant"},
        *({key: message[key]} for key in ("reasoning_content", "content") if message.get(key) is not None),
        *({"tool_calls": [{"index": i, **call}]} for i, call in enumerate(message.get("tool_calls", []))),
    ]
    chunks: list[dict[str, Any]] = [
        *({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas),
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if usage and (asked.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    for chunk in chunks:
        yield server_event(whole | chunk | {"object": "chat.completion.chunk"})
    yield "data: [DONE]\n\n"


def server_event(value: Mapping[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"


def write_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and body for a failure, where the exception itself cannot reach the client."""
    known = [(InputError, 400, "input_error"), (LimitError, 400, "limit"), (InfraError, 503, "infra_error")]
    status, code = next(((s, c) for kind, s, c in known if isinstance(error, kind)), (500, "model_error"))
    return status, error_body(status, code, describe(error))


def error_body(status: int, code: str, message: str) -> dict[str, Any]:
    family = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": family, "param": None, "code": code}}
