"""Whether a reply gives the answer that a user's task file or checkout holds."""

import json
import re
from collections.abc import Sequence

from tracegym.core.verifiers import label_key, matches

_STATED = re.compile(r"^[ \t*]*(?:final )?answer\**:\**[ \t]*(.*)", re.IGNORECASE | re.MULTILINE)
_WRAPPINGS = (("```\n", "\n```"), ("**", "**"), ("`", "`"), ('"', '"'), ("'", "'"), ("", "."))


def is_right(reply: str, answer: str, choices: Sequence[str] | None) -> bool:
    """For a task file: as lenient about the form of a reply as a store's verifier, but not about guesses."""
    if choices or isinstance(_as_json(answer), dict | list):
        return matches(reply, answer, choices or ())
    if isinstance(fields := _as_json(reply), dict):
        # With no choices to tell a guess from a remark, only one field may count.
        value = next(iter(fields.values())) if len(fields) == 1 else fields.get("answer", "")
        reply = value if isinstance(value, str) else json.dumps(value)
    if _is_flag(answer):
        return _holds_flag(reply, answer)
    if label_key(reply) == label_key(answer):
        return True
    # A line "Answer: x" must be the only such line, and the last, or more guesses could follow it.
    last = (reply.strip().splitlines() or [""])[-1]
    states = label_key(last) != label_key(answer) and not label_key(last).startswith("{")
    return states and matches(last, answer) and matches(reply, answer)


def gives(reply: str, answer: str) -> bool:
    """For a checkout: a flag may stand in a sentence. Anything else stands alone, or after "Answer:"."""
    reply, answer = reply.strip(), answer.strip()
    if _is_flag(answer):
        return _holds_flag(reply, answer)
    if reply != answer and len(stated := list(_STATED.finditer(reply))) == 1:
        reply = reply[stated[0].start(1) :].strip()
    for before, after in (_WRAPPINGS[-1], *_WRAPPINGS):
        if reply != answer and reply.startswith(before) and reply.endswith(after):
            reply = reply[len(before) : -len(after)].strip()
    return reply == answer != ""


def _is_flag(answer: str) -> bool:
    return re.fullmatch(r"\w+\{.+\}", answer) is not None


def _holds_flag(reply: str, flag: str) -> bool:
    """It may stand in a sentence that has no other brace, but not end a longer name, as in my_flag."""
    rest, found = re.subn(rf"(?<![^\W_])(?<![^\W_]_){re.escape(flag)}", "", reply)
    return found > 0 and "{" not in rest and "}" not in rest


def _as_json(text: str) -> object:
    try:
        return json.loads(re.sub(r"^```\w*\n|```$", "", text.strip()))
    except (ValueError, RecursionError):
        return None
