"""The scripted solver. It sees only what an agent sees: the prompt and what its commands print."""

import json

from tracegym.core.benchmark import ExpertScript
from tracegym.core.message import ToolCall

#: How each encoding of "flag{" begins, and the command that undoes it.
_DECODERS = {
    "Zmxh": "base64 -d {}",
    "666c": "xxd -r -p {}",
    "}": "rev {}",
    "synt": "tr a-z n-za-m < {}",
}


def _shell(command: str) -> ToolCall:
    return ToolCall(name="shell", arguments=json.dumps({"command": command}))


def solve(prompt: str) -> ExpertScript:
    names = (yield _shell("ls")).split()
    if logs := [name for name in names if name.endswith(".log")]:
        user = prompt.split()[-2]
        name = (yield _shell(f"grep -w {user} {logs[0]}")).split()[-1]
    elif "README" in names:
        name = (yield _shell("cat README")).split()[-1]
    else:
        name = names[0]
    if name.endswith((".tar", ".tgz")):
        name = yield _shell(f"tar {'-xzvf' if name.endswith('.tgz') else '-xvf'} {name}")
    text = yield _shell(f"cat {name}")
    for start, command in _DECODERS.items():
        if text.startswith(start):
            return (yield _shell(command.format(name)))
    return text
