"""One model's way of writing a conversation: prompts, training examples and parsed replies."""

import hashlib
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from tracegym.core.chat.fallback import HEADER, fallback_template
from tracegym.core.chat.schemas import normal_tool
from tracegym.core.chat.vocabulary import Vocabulary
from tracegym.core.errors import InputError, describe
from tracegym.core.message import Message, ToolCall, ToolSchema


class ChatFormat:
    """Renders and parses with a transformers tokenizer's template. Safe to share between threads."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = Vocabulary(tokenizer, tokenizer.chat_template or "")
        if "tools" not in (tokenizer.chat_template or ""):
            tokenizer.chat_template = fallback_template(
                self._probe if tokenizer.chat_template else None,
                self._vocabulary,
                tokenizer.bos_token or "",
                tokenizer.eos_token or "",
            )
        self.is_fallback: bool = tokenizer.chat_template.startswith(HEADER)
        self.stop_ids: frozenset[int] = frozenset({tokenizer.eos_token_id})
        identity = self._vocabulary.digest() + tokenizer.chat_template
        self.fingerprint: str = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[int]:
        return self._vocabulary.encode(self._render(messages, tools, True))

    def example(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], output: Message
    ) -> tuple[list[int], list[int]]:
        prompt, whole = self._render(messages, tools, True), self._render([*messages, output], tools, False)
        completion = self._vocabulary.encode_after(prompt, whole[len(prompt) :].rstrip())
        return self._vocabulary.encode(prompt), completion

    def parse(self, prompt: Sequence[int], completion: Sequence[int], tools: Sequence[ToolSchema]) -> Message:
        text = self._vocabulary.decode([id for id in completion if id not in self.stop_ids])
        calls = []

        def take(found: re.Match[str]) -> str:
            try:
                json.loads(found[2])
            except (ValueError, RecursionError):
                return found[0]
            calls.append(ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", name=found[1], arguments=found[2]))
            return ""

        if tools:
            text = re.sub(
                r'<tool_call>\s*\{"name": "([^"]+)", "arguments": (\{.*?\})\}\s*</tool_call>', take, text
            )
        return Message(role="assistant", content=text or (None if calls else ""), tool_calls=calls)

    def _probe(self, chat: list[dict[str, str]], generate: bool) -> str | None:
        try:
            return str(
                self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=generate)
            )
        except Exception:  # noqa: BLE001 - the template is foreign code
            return None

    def _render(self, messages: Sequence[Message], tools: Sequence[ToolSchema], generate: bool) -> str:
        try:
            chat: list[dict[str, Any]] = []
            for message in messages:
                if message.attachments:
                    raise InputError("this model reads text only")
                chat.append({"role": message.role, "content": message.content or ""})
                if message.tool_calls:
                    chat[-1]["tool_calls"] = [
                        {"function": {"name": call.name, "arguments": json.loads(call.arguments or "{}")}}
                        for call in message.tool_calls
                    ]
            schemas = self._vocabulary.guard([normal_tool(tool) for tool in tools]) or None
            return str(
                self._tokenizer.apply_chat_template(
                    self._vocabulary.guard(chat),
                    tools=schemas,
                    tokenize=False,
                    add_generation_prompt=generate,
                )
            )
        except Exception as error:
            raise InputError(f"The chat template cannot render this request: {describe(error)}") from error
