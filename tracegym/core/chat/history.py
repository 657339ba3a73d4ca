"""Brings messages to one form, whichever framework sent them, as the dicts that templates take."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from tracegym.core.chat.arguments import json_object
from tracegym.core.chat.vocabulary import Vocabulary
from tracegym.core.errors import InputError
from tracegym.core.message import Message, ToolCall


def template_messages(
    messages: Sequence[Message], vocabulary: Vocabulary, *, parallel: bool
) -> list[dict[str, Any]]:
    """Without `parallel`, a turn with several calls becomes a turn for each, followed by its result."""
    chat: list[Message] = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if not message.tool_calls:
            chat.append(message)
            continue
        results = list(takewhile(lambda each: each.role == "tool", messages[position:]))
        position += len(results)
        answers, strays = _pair(message.tool_calls, results)
        if parallel:
            chat += [message, *filter(None, answers)]
        else:
            for call, answer in zip(message.tool_calls, answers, strict=True):
                chat += filter(None, [message.model_copy(update={"tool_calls": [call]}), answer])
                message = Message(role="assistant")  # the text belongs to the first turn alone
        chat += strays
    return [template_message(message, vocabulary) for message in chat]


def _pair(calls: list[ToolCall], results: list[Message]) -> tuple[list[Message | None], list[Message]]:
    """Each call's result, and those left over. Templates show no ids, so only the order tells a model."""
    left = list(results)

    def take(id: str) -> Message | None:
        return next((left.pop(n) for n, each in enumerate(left) if each.tool_call_id == id), None)

    by_id = [take(call.id) for call in calls]
    answers = [answer or (left.pop(0) if left else None) for answer in by_id]
    named = [
        answer and answer.model_copy(update={"name": call.name})
        for call, answer in zip(calls, answers, strict=True)
    ]
    return named, left


def template_message(message: Message, vocabulary: Vocabulary) -> dict[str, Any]:
    if message.attachments:
        kind = message.attachments[0].get("type", "unknown")
        raise InputError(
            f"A {message.role} message has an attachment ({kind}), but only text can be rendered. "
            "Remove it, or use a litellm: model."
        )
    content = message.content or ""
    if message.role != "assistant":
        body = {"role": message.role, "content": content}
        # AutoGen names every user "user". The name of another speaker is information.
        if message.name and message.name != message.role:
            body["name"] = message.name
        if message.role == "tool":
            body["tool_call_id"] = message.tool_call_id or ""
        return dict(vocabulary.guard(body))
    if message.tool_calls and content.isspace():
        content = ""
    turn: dict[str, Any] = {"role": "assistant", "content": vocabulary.guard_reply(content)}
    if message.reasoning:
        turn["reasoning_content"] = vocabulary.guard_reply(message.reasoning)
    if message.tool_calls:
        turn["tool_calls"] = vocabulary.guard([_call(call) for call in message.tool_calls])
    return turn


def _call(call: ToolCall) -> dict[str, Any]:
    # Templates need a dict. Strands sends broken arguments back as {}, so the others' become {} too.
    arguments = json_object(call.arguments) or {}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
