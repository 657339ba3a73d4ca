"""The four ways in which models write tool calls, each as a function from a reply to text and calls.

transformers' `parse_response` does not do here: it raises on a malformed call and discards the raw
argument text, and TRL's templates for it end a call at a closing tag inside a JSON string.
"""

import json
import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tracegym.core.chat.arguments import STRICT, typed
from tracegym.core.chat.vocabulary import well_formed
from tracegym.core.message import ToolCall

#: Each tool's name, with the schema of each of its parameters.
Signatures = Mapping[str, Mapping[str, Any]]
#: Gives the text before, between and after the calls (one piece more than there are calls), and the calls.
Syntax = Callable[[str, Signatures], tuple[list[str], list[ToolCall]]]
#: Reads one call that starts at a position, and says where it ends. Raises ValueError if it is malformed.
_Reader = Callable[[str, int, Signatures], tuple[ToolCall, int]]

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def _expect(pattern: str, text: str, position: int) -> re.Match[str]:
    if found := re.compile(pattern, re.DOTALL).match(text, position):
        return found
    raise ValueError(f"expected {pattern}")


def _call(name: object, arguments: str) -> ToolCall:
    if not (isinstance(name, str) and name and name.isprintable() and arguments.startswith("{")):
        raise ValueError("not a name and a JSON object")
    return ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", name=name, arguments=well_formed(arguments))


def _json_call(text: str, position: int, _: Signatures) -> tuple[ToolCall, int]:
    """Member by member, to keep the arguments as they were written."""
    members: dict[str, str] = {}
    separator = _expect(r"\s*(\{)", text, position)
    while separator[1] != "}":
        key = _expect(r'\s*"(\w+)"\s*:\s*', text, separator.end())
        end = STRICT.raw_decode(text, key.end())[1]
        if key[1] in members:
            raise ValueError("two calls run together")
        members[key[1]] = text[key.end() : end]
        separator = _expect(r"\s*([,}])", text, end)
    arguments = members.get("arguments") or members.get("parameters", "")
    return _call(json.loads(members.get("name", "null")), arguments), separator.end()


@dataclass(frozen=True)
class _Xml:
    """Patterns for a call's name, an argument's key, the end of its value, and the end of the call."""

    name: str
    key: str
    value_end: str
    end: str

    def __call__(self, text: str, position: int, signatures: Signatures) -> tuple[ToolCall, int]:
        found = _expect(rf"\s*{self.name}", text, position)
        name, arguments = found[1], {}
        # Values are not escaped, so a closing tag counts only where the call can go on from it.
        value = rf"(.*?){self.value_end}(?=\s*(?:{self.key}|{self.end}\s*{CLOSE}))"
        while key := re.compile(rf"\s*{self.key}").match(text, found.end()):
            found = _expect(value, text, key.end())
            if re.search(self.key, found[1]):
                raise ValueError("a value that was never closed ran into the next")
            arguments[key[1]] = typed(found[1], signatures.get(name, {}).get(key[1]))
        end = _expect(rf"\s*{self.end}", text, found.end()).end()
        return _call(name, json.dumps(arguments, ensure_ascii=False)), end


def _tagged(read: _Reader, text: str, signatures: Signatures) -> tuple[list[str], list[ToolCall]]:
    pieces, calls, done = [], [], 0
    start = text.find(OPEN)
    while start >= 0:
        try:
            call, end = read(text, start + len(OPEN), signatures)
            end = _expect(rf"\s*{CLOSE}", text, end).end()
        except (ValueError, RecursionError):
            end = start + len(OPEN)
        else:
            pieces.append(text[done:start])
            calls.append(call)
            done = end
        start = text.find(OPEN, end)
    return [*pieces, text[done:]], calls


def _bare_json(text: str, signatures: Signatures) -> tuple[list[str], list[ToolCall]]:
    """Llama marks a call with nothing, so only a reply that is all calls counts."""
    calls: list[ToolCall] = []
    position = _expect(r"\s*(?:<\|python_tag\|>)?", text, 0).end()
    try:
        while not calls or position < len(text):
            call, position = _json_call(text, position, signatures)
            calls.append(call)
            position = _expect(r"\s*;?\s*", text, position).end()
    except (ValueError, RecursionError):
        return [text], []
    return [""] * (len(calls) + 1), calls


_QWEN = _Xml(r"<function=([^<>\n]+)>", r"<parameter=([^<>\n]+)>\n?", r"\n?</parameter>", "</function>")
_GLM = _Xml(r"([\w.:/-]+)", r"<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>", "</arg_value>", "")

SYNTAXES: tuple[Syntax, ...] = (
    partial(_tagged, _json_call),
    partial(_tagged, _QWEN),
    partial(_tagged, _GLM),
    _bare_json,
)
