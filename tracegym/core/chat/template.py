"""A tokenizer's chat template, and the known conversations that show what it can do."""

from collections.abc import Sequence
from typing import Any

from tracegym.core.errors import InputError, describe
from tracegym.core.message import ToolSchema

#: Messages as templates take them.
Chat = Sequence[dict[str, Any]]

SYSTEM, ASK, REPLY, AGAIN = "PROBEsystem", "PROBEask", "PROBEreply", "PROBEagain"
NAME, ABOUT, VALUE, RESULT = "PROBEname", "PROBEabout", "PROBEvalue", "PROBEresult"

CHAT: Chat = [
    {"role": "user", "content": ASK},
    {"role": "assistant", "content": REPLY},
    {"role": "user", "content": AGAIN},
]
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A number."},
        "text": {"type": "string", "description": "Some text."},
    },
    "required": ["count", "text"],
}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": ABOUT, "parameters": _PARAMETERS}}]
ARGUMENTS = {"count": 2, "text": VALUE}


def calling_chat(calls: int = 1, content: str = "") -> Chat:
    """A question, a turn with that many calls, and their results."""
    ids = [f"probe000{n}" for n in range(calls)]  # Mistral's template insists on nine characters
    function = {"name": NAME, "arguments": ARGUMENTS}
    made = [{"id": id, "type": "function", "function": function} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "name": NAME, "content": RESULT} for id in ids]
    return [CHAT[0], {"role": "assistant", "content": content, "tool_calls": made}, *results]


class Template:
    """The template as it is now: a later change to the tokenizer's does not reach it."""

    def __init__(self, tokenizer: Any) -> None:
        self._apply = tokenizer.apply_chat_template
        named = tokenizer.chat_template
        if not isinstance(named, dict):
            named = {"default": named or ""}
        self._for_tools: str = named.get("tool_use") or named.get("default", "")
        self._for_text: str = named.get("default") or self._for_tools
        self.source = "".join(dict.fromkeys([self._for_text, self._for_tools]))

    def render(self, chat: Chat, tools: Sequence[ToolSchema] = (), *, generate: bool = True) -> str:
        try:
            text: str = self._apply(
                list(chat),
                tools=list(tools) or None,  # Llama's template takes an empty list for "has tools"
                chat_template=self._for_tools if tools else self._for_text,
                add_generation_prompt=generate,
                tokenize=False,
            )
        except Exception as error:  # the template is foreign code
            raise InputError(
                f"The model's chat template cannot render this request ({describe(error)}). "
                "Change the messages, or use another model."
            ) from error
        return text

    def probe(self, chat: Chat, tools: Sequence[ToolSchema] = (), *, generate: bool = True) -> str:
        """The text of a known conversation; empty if the template refuses it."""
        try:
            return self.render(chat, tools, generate=generate) if self.source else ""
        except InputError:
            return ""

    def renders_tools(self) -> bool:
        """Whether schemas, calls and results all reach the prompt. Many templates drop them in silence."""
        text = self.probe(calling_chat(), TOOLS)
        return all(part in text for part in (ABOUT, VALUE, RESULT))
