"""Reads messages and tools as OpenAI, Anthropic, Gemini, Bedrock, Inspect and OpenTelemetry spell them."""

import json
from dataclasses import dataclass, field
from typing import Any

from tracegym.core.formats import Lose, Record
from tracegym.core.message import Message, Role, ToolCall, ToolSchema
from tracegym.recorders.formats.conversion.json_values import (
    as_name,
    as_text,
    kind,
    mapping,
    objects,
    parsed,
    pick,
)

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "chatgpt", "bing", "bard", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    # smolagents writes both as text, and sends them in these roles.
    "tool-call": "assistant",
    "tool-response": "user",
}
_TEXT = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_REASONING = ("reasoning", "thinking", "redacted_thinking", "reasoningContent")
_CALLS = ("tool_call", "tool_use", "function_call", "custom_tool_call", "toolUse")
_RESULTS = (
    "tool_call_response",
    "tool_result",
    "function_call_output",
    "custom_tool_call_output",
    "toolResult",
)
#: Gemini names a part by one of its keys.
_GEMINI = {
    **dict.fromkeys(("function_call", "functionCall"), "tool_call"),
    **dict.fromkeys(("function_response", "functionResponse"), "tool_call_response"),
    **dict.fromkeys(("inline_data", "inlineData", "file_data", "fileData"), "media"),
}
#: OpenAI's other parts, which a `Message` keeps as they are.
ATTACHMENTS = ("image_url", "input_audio", "file")
#: Where a message has what was said. Beside `content`, the last three are about something else.
_SAID = ("content", "parts", "refusal", "value", "text", "message")
_ABOUT = ("role", "from", "type", "id", "name", "tool_call_id", "finish_reason", "status", "model", "agent")


@dataclass(frozen=True)
class Turn:
    """A message in a conversation."""

    message: Message
    #: An assistant's message that is only history: an example, or a copy of an earlier turn.
    context: bool = False
    #: A tool's result that is an error.
    failed: bool = False
    #: The fields of the `Step` that an assistant's message ends, where they are known.
    step: Record = field(default_factory=dict)
    #: The history before it is dropped, apart from the system prompt.
    restarts: bool = False


@dataclass
class _Parts:
    lose: Lose
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Turn] = field(default_factory=list)
    attachments: list[Record] = field(default_factory=list)

    def add(self, content: Any) -> None:
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict):
                self._add(part)
            else:
                self.text.append(as_text(part))

    def _add(self, part: Record) -> None:
        if key := next((each for each in _GEMINI if isinstance(part.get(each), dict)), None):
            part = part[key] | {"type": _GEMINI[key]}
        elif part.get("thought") is True:
            part = part | {"type": "thinking"}
        if not isinstance(sort := part.get("type"), str) and len(part) == 1:  # Bedrock names it by its key
            [(sort, inner)] = part.items()
            part = inner if isinstance(inner, dict) and sort in (*_CALLS, *_RESULTS, *_REASONING) else part
        if sort in _TEXT or sort == "json":
            said = pick(part, "text", "content", "refusal", "json")
            self.text.append(as_text(part if said is None and sort is None else said))
        elif sort in _REASONING:
            self._think(part)
        elif sort in _CALLS and "tool_type" not in part:  # Inspect's are run by the provider
            self.calls.append(read_call(part))
        elif sort in _RESULTS:
            result = {
                "role": "tool",
                "content": pick(part, "response", "result", "output", "content"),
                "tool_call_id": pick(part, "call_id", "tool_use_id", "toolUseId", "id"),
            }
            self.results += read_turn(part | result, self.lose)
        elif sort in ATTACHMENTS:
            self.attachments.append(part)
        elif url := _image_url(part, str(sort)):
            self.attachments.append({"type": "image_url", "image_url": {"url": url}})
        else:
            self.lose(f"content parts of the type {str(sort)[:40]!r}")

    def _think(self, part: Record) -> None:
        keys = (
            ("summary",) if part.get("redacted") else ("reasoning", "thinking", "text", "content", "summary")
        )
        thought = next(filter(None, map(mapping(part.get("reasoningText", part)).get, keys)), "")
        if isinstance(thought, list):
            thought = "\n\n".join(as_text(mapping(each).get("text", each)) for each in thought)
        if thought:
            self.reasoning.append(as_text(thought))
        else:
            self.lose("encrypted or empty reasoning blocks")


def _image_url(part: Record, sort: str) -> str | None:
    source = mapping(part.get("source")) or mapping(part.get("image")) or part
    if "image" not in sort and part.get("modality") != "image":
        return None
    url = pick(source, "url", "path", "uri", "image_url", "image")
    data, media = pick(source, "data", "content"), pick(source, "media_type", "mime_type")
    return url if isinstance(url, str) else f"data:{media};base64,{data}" if data and media else None


def read_call(call: Record) -> ToolCall:
    function = mapping(pick(call, "function", "custom")) or call
    if not isinstance(name := pick(function, "name", "function_name", "function"), str):
        raise ValueError("a tool call has no name")
    arguments = pick(function, "arguments", "input", "args", "parameters")
    id = as_name(pick(call, "call_id", "tool_call_id", "toolUseId", "id"))
    return ToolCall(id=id, name=name, arguments=as_text({} if arguments is None else arguments))


def read_turn(body: Record, lose: Lose) -> list[Turn]:
    """Several, if the message holds the results of tools."""
    if "role" not in body and body.get("type") in (*_CALLS, *_RESULTS, *_REASONING):  # the Responses API
        body = {"role": "user" if body["type"] in _RESULTS else "assistant", "content": [body]}
    if (role := ROLES.get(str(said := pick(body, "role", "type")).strip().lower())) is None:
        found = f"the role {said[:40]!r}" if isinstance(said, str) else "no role"
        raise ValueError(f"a message has {found}, not system, user, assistant or tool")
    parts, content = _Parts(lose), pick(body, *(_SAID[:3] if "content" in body else _SAID))
    parts.add(as_text(content) if role == "tool" and not _are_parts(content) else content)
    calls = [call for key in ("tool_calls", "invalid_tool_calls") for call in objects(body.get(key), key)]
    # A table gives every message this field, with nothing in it.
    if (old := body.get("function_call")) and not (isinstance(old, dict) and not any(old.values())):
        calls.append(mapping(old))
    parts.calls += map(read_call, calls)
    if thought := pick(body, "reasoning_content", "reasoning", "thinking"):
        parts.reasoning = [as_text(thought)]
    elif blocks := body.get("thinking_blocks"):
        parts.add(blocks)
    text, error = "".join(parts.text), mapping(body.get("error")).get("message")
    if parts.results and not (text or parts.calls or parts.attachments):
        return parts.results
    if not (body.keys() & _SAID or parts.calls or parts.reasoning or error):
        for key in (key for key, value in body.items() if key not in _ABOUT and isinstance(value, str)):
            lose(f"values of the field {key[:40]!r} in messages with no content")
    id = pick(body, "tool_call_id", "tool_call_ids")
    message = Message(
        role="user" if parts.results and role == "tool" else role,
        content=text or (f"Error: {error}" if error else None if parts.calls else ""),
        reasoning="\n\n".join(parts.reasoning) or None,
        tool_calls=parts.calls,
        tool_call_id=as_name(id[0] if isinstance(id, list) and id else id or None) or None
        if role == "tool"
        else None,
        name=as_name(pick(body, "name", "function")) or None,
        attachments=parts.attachments,
    )
    turn = Turn(
        message,
        context=body.get("weight") == 0 or body.get("is_demo") is True,
        failed=bool(error or body.get("is_error")) or body.get("status") == "error",
        step={key: body[key] for key in ("agent", "model") if isinstance(body.get(key), str)},
    )
    return [*parts.results, turn]


def _are_parts(content: Any) -> bool:
    """A tool's result may also be plain data, which the model saw as JSON."""
    known = {*_TEXT, *_RESULTS, *ATTACHMENTS, "image", "input_image", "audio", "document", "json"}

    def is_part(part: Any) -> bool:
        return isinstance(part, dict) and (
            str(part.get("type")) in known or (len(part) == 1 and part.keys() <= known)
        )

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


class Histories:
    """Reads lists of messages. Each call of a run repeats its history, which is read and kept only once."""

    def __init__(self, lose: Lose) -> None:
        self._lose = lose
        self._read: dict[str, list[Turn]] = {}

    def turns(self, bodies: Any, name: str) -> list[Turn]:
        turns: list[Turn] = []
        joins = False
        for body in objects(bodies, name):
            if (read := self._read.get(key := json.dumps(body))) is None:
                read = self._read[key] = read_turn(body, self._lose)
            # The Responses API lists the reasoning, the text and each call of one reply as items.
            item = "role" not in body and body.get("type") in (*_CALLS, *_REASONING)
            if (item or joins) and turns and turns[-1].message.role == read[0].message.role == "assistant":
                turns[-1] = Turn(joined([turns[-1].message, read[0].message]))
            else:
                turns += read
            joins = item
        return turns


def joined(messages: list[Message]) -> Message:
    """The parts of one reply as one message."""
    calls = [call for each in messages for call in each.tool_calls]
    return Message(
        role="assistant",
        content="".join(each.content or "" for each in messages) or (None if calls else ""),
        reasoning="\n\n".join(each.reasoning for each in messages if each.reasoning) or None,
        tool_calls=calls,
        attachments=[part for each in messages for part in each.attachments],
    )


def read_tools(value: Any) -> list[ToolSchema]:
    """In OpenAI's shape. A schema that has it already is not touched."""
    value = parsed(value)
    listed = objects([value] if isinstance(value, dict) else value, "tools")
    grouped = (pick(each, "function_declarations", "functionDeclarations") or [each] for each in listed)
    return [_tool(each) for group in grouped for each in objects(group, "tools")]


def _tool(tool: Record) -> ToolSchema:
    if function := mapping(tool.get("function")):
        return {**tool, "function": function, "type": tool.get("type", "function")}
    tool = mapping(tool.get("toolSpec")) or tool
    if "name" not in tool:
        if "type" not in tool:
            raise ValueError("a tool has no name")
        return tool  # one that the provider runs, such as a web search
    schema = parsed(pick(tool, "parameters", "input_schema", "inputSchema", "parameters_json_schema"))
    if not isinstance(schema, dict | list | None):
        raise ValueError(f"the parameters of the tool {tool['name']!r} are {kind(schema)}, not an object")
    if isinstance(schema, dict) and schema.keys() == {"json"}:
        schema = schema["json"]
    fields = {key: tool.get(key) for key in ("name", "description")} | {"parameters": schema}
    fields |= {key: tool.get(key) for key in ("strict", "required")}
    return {"type": "function", "function": {key: each for key, each in fields.items() if each is not None}}
