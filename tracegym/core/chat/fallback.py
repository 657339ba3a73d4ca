"""Builds a tool-capable template out of the turn markers of one that is not."""

import json
import re
from importlib.resources import files
from os.path import commonprefix
from typing import Any

from tracegym.core.chat.template import AGAIN, ASK, CHAT, REPLY, SYSTEM, Template
from tracegym.core.chat.vocabulary import any_of, control_tokens
from tracegym.core.errors import InputError, warn

#: The first line of every fallback template, by which a reloaded checkpoint is known.
HEADER = "{#- tracegym fallback template -#}\n"


def fallback_template(tokenizer: Any, own: Template) -> str:
    """The source of a template that writes turns as the model's own does, and tools too."""
    bos, eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
    markers = _own_markers(own, any_of(control_tokens(tokenizer, own.source)), eos)
    if own.source and not markers:
        warn("The turn markers of this model's chat template could not be read, so plain ones are used.")
    markers = markers or _plain_markers(bos, eos)
    lines = [
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in markers.items()
    ]
    return HEADER + "".join(lines) + files(__package__).joinpath("fallback.jinja").read_text("utf-8")


def _plain_markers(bos: str, eos: str) -> dict[str, str]:
    if not eos:
        raise InputError("The tokenizer has no token to end a turn with. Set its eos_token.")
    start = "" if bos == eos else bos
    markers = {"start": start, "start_without_system": start}
    for role in ("system", "user", "assistant", "tool"):
        markers[f"{role}_open"] = f"{role.title()}:\n"
        markers[f"{role}_close"] = f"{eos}\n" if role == "assistant" else "\n"
    return markers


def _own_markers(own: Template, control: re.Pattern[str], eos: str) -> dict[str, str] | None:
    """Render a known conversation, and read what the template put between the messages."""
    pieces = re.split(f"{ASK}|{REPLY}|{AGAIN}", own.probe(CHAT))
    if len(pieces) != 4:
        return None
    head, to_assistant, to_user, _ = pieces
    assistant_close, user_open = _split(to_user, control)
    user_close, assistant_open = _split(to_assistant, control)
    if not assistant_close:
        if not eos:
            return None
        assistant_close = eos
    if not head.endswith(user_open):
        return None
    start = head.removesuffix(user_open)
    markers = {
        "start": start,
        "start_without_system": start,
        "system_open": user_open,
        "system_close": user_close,
        "user_open": user_open,
        "user_close": user_close,
        "assistant_open": assistant_open,
        "assistant_close": assistant_close,
        "tool_open": f"{user_open}<tool_response>",
        "tool_close": f"</tool_response>{user_close}",
    }
    # Where a role is a word and not a token, a tool can have a turn of its own, which is shorter.
    if "user" in control.sub("", user_open):
        markers |= {"tool_open": user_open.replace("user", "tool"), "tool_close": user_close}
    pieces = re.split(f"{SYSTEM}|{ASK}", own.probe([{"role": "system", "content": SYSTEM}, CHAT[0]]))
    if len(pieces) == 3 and pieces[1].endswith(user_open):
        opening = re.escape(commonprefix([user_open, assistant_open]))  # noqa: RUF071 - text, not paths
        found = [*re.finditer(opening, pieces[0])] if opening else []
        cut = found[-1].start() if found else 0
        markers |= {
            "start": pieces[0][:cut],
            "system_open": pieces[0][cut:],
            "system_close": pieces[1].removesuffix(user_open),
        }
    return markers


def _split(between: str, control: re.Pattern[str]) -> tuple[str, str]:
    """The end of one turn (a control token, with the space around it) and the start of the next."""
    close = re.match(rf"\s*(?:{control.pattern})\s*", between)
    if close is None or close.end() == len(between):
        return "", between
    return between[: close.end()], between[close.end() :]
