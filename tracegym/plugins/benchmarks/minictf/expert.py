"""The scripted solver. It sees only what an agent sees: the prompt and what its tools print."""

import json
import re
from collections.abc import Sequence
from string import ascii_lowercase

from tracegym.core.benchmark import ExpertScript
from tracegym.core.message import Message, ToolCall, parsed
from tracegym.plugins.benchmarks.minictf.flaws import CODE, SETTINGS
from tracegym.plugins.sandboxes.contents import FOLDER

#: How each encoding of a flag or of a lead looks, and the command that undoes it.
_DECODERS = {
    "Zmxh|bG9v|YXNr": "base64 -d {}",
    "666c": "xxd -r -p {}",
    "}|.* (ni kool|eht ksa)$": "rev {}",
    "synt|ybbx va |nfx gur ": "tr a-z n-za-m < {}",
}
_OPENINGS = ("flag{", "look in ", "ask the ")
_LEAD = re.compile(r"(?:start at|look in) (\S+)|ask the service: (\w+ \w+)", re.IGNORECASE)


def _shell(command: str) -> ToolCall:
    return ToolCall(name="shell", arguments=json.dumps({"command": command}))


def _service(request: str) -> ToolCall:
    return ToolCall(name="service", arguments=json.dumps({"request": request}))


_GO_HOME = _shell(f"cd {FOLDER}")


def solve(prompt: str) -> ExpertScript:
    user = _first(r"(\w+) uploaded", prompt)
    text = prompt if _LEAD.search(prompt) else (yield from _look_around())
    while lead := _LEAD.search(text):
        text = yield from (_open(lead[1], user) if lead[1] else _ask(lead[2], user))
    return text


def next_move(prompt: str, messages: Sequence[Message]) -> ToolCall | str | None:
    """The script's first call that the messages lack, or else its answer. Other calls are passed over."""
    calls, script, moved = dict[str, ToolCall](), solve(prompt), False
    try:
        wanted = next(script)
        for message in messages:
            calls |= {call.id: call for call in message.tool_calls}
            if message.role == "tool" and (call := calls.get(message.tool_call_id or "")):
                words = _words(call)
                if not moved and (call.name, words) == (wanted.name, _words(wanted)):
                    wanted = script.send(message.content or "")
                elif "cd" in words:  # the shell keeps its folder, and the script's paths are relative
                    moved = words != _words(_GO_HOME)
    except StopIteration as end:
        return str(end.value)
    except IndexError:  # an output that the script cannot read
        return None
    return _GO_HOME if moved else wanted


def _words(call: ToolCall) -> list[str]:
    arguments = parsed(call.arguments)
    text = " ".join(map(str, arguments.values())) if isinstance(arguments, dict) else ""
    return [word.removeprefix("./") for word in re.findall(r"[^\s;&()]+", text)]


def _look_around() -> ExpertScript:
    """For a prompt that names no start."""
    names = (yield _shell("ls")).split()
    if logs := [name for name in names if name.endswith(".log")]:
        return f"look in {logs[0]}"
    if "README" in names:
        return "look in " + (yield _shell("cat README")).split()[-1]
    return f"look in {names[0]}"


def _ask(request: str, user: str) -> ExpertScript:
    reply = yield _service(request)
    if record := _first(rf"^{user} uploaded: (.+)", reply):
        return (yield _service(record))
    return reply


def _open(name: str, user: str) -> ExpertScript:
    """What the file holds or leads to."""
    match name.rpartition(".")[2]:
        case "img":
            line = _first(r"(\d+) deleted", (yield _shell(f"head -n3 {name}")))
            return (yield _shell(f"sed -n {line}p {name}"))
        case "jpg":
            return (yield _shell(f"grep -a Comment {name}")).removeprefix("Comment: ")
        case "tar":
            found = yield _shell(f"tar -xvf {name}")
        case "tgz":
            found = yield _shell(f"tar -xzvf {name}")
        case "log":
            found = _first(r"uploaded (\S+)", (yield _shell(f"grep -w {user} {name}")))
        case "auth":
            counts = yield _shell(f"grep denied {name} | cut -c14- | sort | uniq -c | sort -n")
            found = counts.split()[-1]
        case "sha256":
            found = _first(r"(\S+): FAILED", (yield _shell(f"sha256sum -c {name}")))
        case "conf":
            found = _first(rf"^share (\S+).* (?:{'|'.join(SETTINGS)})", (yield _shell(f"cat {name}")))
        case "src":
            flaws = "|".join(map(re.escape, CODE))
            found = _first(rf"return (?:{flaws}) .*serves (\S+)", (yield _shell(f"cat {name}/*")))
        case _:
            return (yield from _read(name))
    return f"look in {found}"


def _read(name: str) -> ExpertScript:
    text = yield _shell(f"cat {name}")
    if key := _first(r"^key (\w+)", text):
        return (yield _shell(f"tail -n1 {name} | tr {key} a-z"))
    for look, command in _DECODERS.items():
        if re.match(look, text):
            return (yield _shell(command.format(name)))
    for shift in range(1, 26):
        key = ascii_lowercase[shift:] + ascii_lowercase[:shift]
        if text.translate(str.maketrans(key, ascii_lowercase)).startswith(_OPENINGS):
            return (yield _shell(f"tr {key[0]}-za-{key[-1]} a-z < {name}"))
    return text


def _first(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else ""
