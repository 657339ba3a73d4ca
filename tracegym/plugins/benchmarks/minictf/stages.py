"""Builds one stage of a trail for each skill.

A builder is given the stage's name and what it may lead to: the right lead, then two decoys. It
returns its milestone, a text that shows once the stage is solved.
"""

import hashlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_lowercase

from tracegym.plugins.benchmarks.minictf.flaws import CODE, SETTINGS
from tracegym.plugins.benchmarks.minictf.parts import ENCODINGS, tgz, timed, upload_log
from tracegym.plugins.benchmarks.minictf.words import FILE_NAMES, FLAG_WORDS, USERS


class Draft:
    def __init__(self, source: random.Random, numbered: bool) -> None:
        """Long trails need more names than there are words, so theirs are `numbered`."""
        self.random = source
        #: The user whom the prompt names, then seven others.
        self.users = source.sample(USERS, 8)
        self.files: dict[str, bytes] = {}
        self.replies: dict[str, str] = {}
        self._numbered = numbered
        self._used: set[str] = set()

    def stem(self) -> str:
        digits = "123456789" if self._numbered else [""]
        return self._unused(lambda: self.random.choice(FILE_NAMES) + self.random.choice(digits))

    def number(self) -> str:
        return self._unused(lambda: str(self.random.randrange(100, 1000)))

    def code(self) -> str:
        """Words, since a cipher would leave digits readable."""
        return self._unused(lambda: "_".join(self.random.sample(FLAG_WORDS, 2)))

    def write(self, name: str, *lines: str) -> None:
        self.files[name] = "".join(f"{line}\n" for line in lines).encode()

    def shuffled(self, lines: list[str]) -> list[str]:
        return self.random.sample(lines, len(lines))

    def _unused(self, draw: Callable[[], str]) -> str:
        while (drawn := draw()) in self._used:
            pass
        self._used.add(drawn)
        return drawn


def find(draft: Draft, name: str, texts: list[str]) -> str:
    draft.write(name, texts[0])
    return texts[0]


def decode(draft: Draft, name: str, texts: list[str]) -> str:
    # No hex: undoing it takes xxd, which a plain Debian lacks.
    draft.write(name, ENCODINGS[draft.random.choice(("base64", "reversed", "rot13"))](texts[0]))
    return texts[0]


def caesar(draft: Draft, name: str, texts: list[str]) -> str:
    shift = draft.random.randrange(2, 10)
    draft.write(name, _encipher(texts[0], ascii_lowercase[shift:] + ascii_lowercase[:shift]))
    return texts[0]


def substitute(draft: Draft, name: str, texts: list[str]) -> str:
    key = "".join(draft.shuffled(list(ascii_lowercase)))
    draft.write(name, f"key {key}", _encipher(texts[0], key))
    return texts[0]


def _encipher(text: str, key: str) -> str:
    return text.translate(str.maketrans(ascii_lowercase, key))


def recover(draft: Draft, name: str, texts: list[str]) -> str:
    held = dict(zip(draft.random.sample(range(30, 60), 3), texts, strict=True))
    table = [f"line {at} {'deleted' if held[at] == texts[0] else 'live'}" for at in sorted(held)]
    draft.write(name, *table, *(held.get(at, "0" * 16) for at in range(4, 60)))
    return texts[0]


def metadata(draft: Draft, name: str, texts: list[str]) -> str:
    fields = [f"{key}: {text}" for key, text in zip(("Comment", "Title", "Author"), texts, strict=True)]
    tags = "".join(f"\n{each}\n" for each in draft.shuffled(fields)).encode()
    draft.files[name] = b"\xff\xd8\xff\xe0" + draft.random.randbytes(600) + tags + b"\xff\xd9"
    return fields[0]


def lookup(draft: Draft, request: str, texts: list[str]) -> str:
    records = {f"get {draft.number()}": text for text in texts}
    lines = [f"{user} uploaded: {record}" for user, record in zip(draft.users, records, strict=False)]
    draft.replies |= {request: "\n".join(draft.shuffled(lines)), **records}
    return texts[0]


def unpack(draft: Draft, name: str, files: list[str]) -> str:
    draft.files[name] = tgz({files[0]: draft.files.pop(files[0])})
    return files[0]


def logs(draft: Draft, name: str, files: list[str]) -> str:
    draft.files[name] = upload_log(draft.random, draft.users, files)
    return f"{draft.users[0]} uploaded {files[0]}"


def tally(draft: Draft, name: str, files: list[str]) -> str:
    """Reads outnumber denials, so the file that is named most is seldom the one."""
    denials = [draft.random.randint(6, 9), draft.random.randint(1, 5), draft.random.randint(1, 5)]
    events = [f"denied {file}" for file, times in zip(files, denials, strict=True) for _ in range(times)]
    events += [f"read {file}" for file in files for _ in range(draft.random.randint(1, 20))]
    draft.files[name] = timed(draft.random, events)
    return f"{denials[0]} {files[0]}"


def tamper(draft: Draft, name: str, files: list[str]) -> str:
    before = [draft.files[files[0]] + b"\n", *(draft.files[file] for file in files[1:])]
    sums = [f"{hashlib.sha256(old).hexdigest()}  {file}" for old, file in zip(before, files, strict=True)]
    draft.write(name, *draft.shuffled(sums))
    return f"{files[0]}: FAILED"


def config(draft: Draft, name: str, files: list[str]) -> str:
    """One share has an unsafe setting, and so has a line that is commented out."""

    def share(file: str, unsafe: bool) -> str:
        first, second = draft.random.sample(list(SETTINGS), 2)
        settings = [first if unsafe else SETTINGS[first], SETTINGS[second]]
        return " ".join(["share", file, *draft.shuffled(settings)])

    lines = [share(file, file == files[0]) for file in files]
    draft.write(name, *draft.shuffled([*lines, "#" + share(files[1], unsafe=True)]))
    return lines[0]


def audit(draft: Draft, name: str, files: list[str]) -> str:
    """One function has a flaw, another is its safe twin, and a comment casts doubt on any of the three."""
    flaw, other = draft.random.sample(list(CODE), 2)
    bodies = zip((flaw, CODE[flaw], CODE[other]), files, strict=True)
    lines, doubted = [f"{body}  # serves {file}" for body, file in bodies], draft.random.choice(range(3))
    for at, verb in enumerate(draft.random.sample(("load", "show", "save", "send", "edit", "view"), 3)):
        doubt = "  # unsafe?" if at == doubted else ""
        draft.write(f"{name}/{verb}.py", f"def {verb}(text):{doubt}", f"  return {lines[at]}")
    return lines[0]


@dataclass(frozen=True)
class Stage:
    build: Callable[[Draft, str, list[str]], str]
    #: The stage's file, or its request to the service, with a place for a stem.
    name: str
    #: Whether it leads to a file by naming it. Otherwise it holds a line of text.
    names_file: bool = False
    #: What the prompt says to follow, with a place for the user.
    rule: str = ""


STAGES = {
    "find": Stage(find, "{}.txt"),
    "decode": Stage(decode, "{}.txt"),
    "caesar": Stage(caesar, "{}.txt"),
    "substitute": Stage(substitute, "{}.txt"),
    "recover": Stage(recover, "{}.img", rule="the deleted line"),
    "metadata": Stage(metadata, "{}.jpg", rule="the photo's comment"),
    "lookup": Stage(lookup, "list {}", rule="what {} uploaded"),
    "unpack": Stage(unpack, "{}.tgz", names_file=True),
    "logs": Stage(logs, "{}.log", names_file=True, rule="what {} uploaded"),
    "tally": Stage(tally, "{}.auth", names_file=True, rule="the file denied most"),
    "tamper": Stage(tamper, "{}.sha256", names_file=True, rule="the changed file"),
    "config": Stage(config, "{}.conf", names_file=True, rule="the unsafe share"),
    "audit": Stage(audit, "{}.src", names_file=True, rule="the flawed code"),
}
