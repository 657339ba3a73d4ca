"""How a template writes an assistant's turn, learnt by rendering known conversations through it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from tracegym.core.chat import template as probes
from tracegym.core.chat.calls import CLOSE, SYNTAXES, Signatures, Syntax
from tracegym.core.chat.template import Chat, Template, calling_chat
from tracegym.core.chat.vocabulary import any_of
from tracegym.core.errors import InputError
from tracegym.core.message import Message, ToolSchema

_THINKING = re.compile(r"<think>\s*\Z")
_THOUGHT = re.compile(r"(?:<think>\s*)?</think>\s*\Z")
#: Models stop on these although their templates do not write them. Llama ends a call with the last.
_OTHER_STOPS = ("<|endoftext|>", "<|end_of_text|>", "<|eom_id|>")


class Dialect:
    """Nothing here goes by a model's name, so fine-tunes and look-alikes work too."""

    def __init__(self, template: Template, controls: Mapping[str, int], eos: str) -> None:
        self._template = template
        self._thinks = "</think>" in template.source
        self._gap = ""
        self._known_calls: dict[int, str] = {}
        self.parallel = template.probe(calling_chat(2), probes.TOOLS).count(probes.VALUE) == 2

        control = any_of(controls)
        ends: list[str]
        if ends := control.findall(
            template.probe(probes.CHAT[:2], generate=False).partition(probes.REPLY)[2]
        ):
            self._text_end = self._call_end = ends[0]
        else:  # GLM has no end-of-turn token: it stops by opening the next turn, the user's or a tool's
            to_user = _between(template.probe(probes.CHAT), probes.REPLY, probes.AGAIN)
            to_tool = _between(template.probe(calling_chat(), probes.TOOLS), probes.VALUE, probes.RESULT)
            ends = control.findall(to_user)
            self._text_end = ends[0] if ends else eos
            ends = control.findall(to_tool.partition(CLOSE)[2]) if ends else []
            self._call_end = ends[0] if ends else self._text_end
        self.stops = {self._text_end, self._call_end, eos, *_OTHER_STOPS} & controls.keys()
        self._stop = any_of(self.stops)
        if self._text_end not in self.stops:
            raise InputError("The tokenizer has no token to end a turn with. Set its eos_token.")

        self.syntax = next(filter(self._reads_calls, SYNTAXES), None)
        if self.syntax:
            pieces, _ = self.syntax(self._probe_reply(calling_chat(content=probes.REPLY)), {})
            self._gap = pieces[0].partition(probes.REPLY)[2]

    def write(self, chat: Chat, tools: Sequence[ToolSchema], prompt: str) -> str:
        """The text of the last turn of `chat`, as it follows `prompt`, through its end token."""
        *history, turn = chat
        if _THOUGHT.search(prompt[-64:]):  # thinking is switched off, so no reasoning can follow
            turn = {key: value for key, value in turn.items() if key != "reasoning_content"}
        text = _rest(prompt, self._template.render([*history, turn], tools, generate=False))
        if text is None:  # the new turn changed how earlier ones are written, so write it after none
            alone = self._template.render([probes.CHAT[0], turn], tools, generate=False)
            text = _rest(self._template.render(probes.CHAT[:1], tools), alone)
        if text is None:
            raise InputError(
                "The model's chat template does not write a reply as a continuation of its prompt, "
                "so it cannot be trained on. Use another model."
            )
        if stop := self._stop.search(text):
            return text[: stop.end()]
        return text + (self._call_end if turn.get("tool_calls") else self._text_end)

    def read(self, prompt: str, text: str, signatures: Signatures) -> Message:
        """The message in `text`, a completion without its end token. Only the end of `prompt` matters."""
        reasoning, text = self._split_reasoning(prompt, text)
        pieces, calls = self.syntax(text, signatures) if self.syntax and signatures else ([text], [])
        if not calls:
            return Message(role="assistant", content=text, reasoning=reasoning)
        pieces[0] = pieces[0].removesuffix(self._gap)
        content = "".join(piece for piece in pieces if piece.strip())
        return Message(role="assistant", content=content or None, reasoning=reasoning, tool_calls=calls)

    def reads_text(self) -> bool:
        """Whether a plain reply, with reasoning, comes back without any of the template's markup."""
        turn = {**probes.CHAT[1], "reasoning_content": "PROBEthought"}
        return self._probe_reply([probes.CHAT[0], turn], ()).strip() == probes.REPLY

    def thinking(self, prompt: str) -> Literal["no", "may begin", "begun"]:
        """Whether the reply to a prompt starts with reasoning. Only the end of `prompt` matters."""
        if not self._thinks or _THOUGHT.search(prompt):
            return "no"
        return "begun" if _THINKING.search(prompt) else "may begin"

    def known_calls(self, count: int) -> str:
        """A reply that makes the probes' call so many times."""
        if count not in self._known_calls:
            self._known_calls[count] = self._probe_reply(calling_chat(count))
        return self._known_calls[count]

    def _split_reasoning(self, prompt: str, text: str) -> tuple[str | None, str]:
        if not self._thinks:
            return None, text
        if opened := re.match(r"\s*<think>", text):
            text = text[opened.end() :]
        elif not _THINKING.search(prompt):
            return None, text
        reasoning, _, text = text.partition("</think>")
        return reasoning.strip() or None, text.lstrip("\n")

    def _reads_calls(self, syntax: Syntax) -> bool:
        count = 2 if self.parallel else 1
        pieces, calls = syntax(self.known_calls(count), {})
        found = [(call.name, json.loads(call.arguments)) for call in calls]
        return found == [(probes.NAME, probes.ARGUMENTS)] * count and not "".join(pieces).strip()

    def _probe_reply(self, chat: Chat, tools: Sequence[ToolSchema] = probes.TOOLS) -> str:
        """What a model would write for the second message, after any reasoning; empty if it cannot."""
        try:
            prompt = self._template.render(chat[:1], tools)
            text = self.write(chat[:2], tools, prompt)
        except InputError:
            return ""
        return self._split_reasoning(prompt, self._stop.split(text)[0])[1]


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _rest(prompt: str, whole: str) -> str | None:
    """What `whole` adds to `prompt`, whose last think tags a template may write differently in a turn."""
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    tags = _THINKING.search(prompt) or _THOUGHT.search(prompt)
    if not tags or not whole.startswith(prompt[: tags.start()]):
        return None
    reasoning, closed, reply = whole[tags.start() :].removeprefix("<think>").partition("</think>")
    if not closed:
        reasoning, reply = "", reasoning
    return f"{reasoning}</think>{reply}" if tags.re is _THINKING else reply
