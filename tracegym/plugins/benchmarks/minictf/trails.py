"""Builds a trail: a puzzle that starts at a named place, and in which each stage leads to the next.

After its first stage a trail runs in several lanes that look alike, and only one ends in the flag,
so skipping a stage leaves a guess. `unlock` divides a trail into legs. A leg's lanes end in codes,
and the next leg's files exist only once the service has been sent the right one.

A builder is given the stage's name and what it may lead to: the right lead, then two decoys. It
returns its milestone, a text that shows once the stage is solved.
"""

import hashlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_lowercase

from tracegym.core.hashing import derive_seed
from tracegym.plugins.benchmarks.minictf.families import tier
from tracegym.plugins.benchmarks.minictf.flaws import CODE, SETTINGS
from tracegym.plugins.benchmarks.minictf.parts import ENCODINGS, Puzzle, draw_flags, tgz, timed, upload_log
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


class Trail:
    """The prompt is ready at once, since listing tasks needs no more. Call `build` one time."""

    def __init__(self, split: str, seed: int, family: str, number: int) -> None:
        source, long = random.Random(derive_seed("minictf", split, seed, family, number)), tier(family) > 3
        self._draft, self._split, self._lanes = Draft(source, numbered=long), split, 6 if long else 3
        self._legs = [_with_notes(leg.strip("+").split("+")) for leg in family.split("unlock")]
        # With no stage before it, the first code lies in a plain note.
        self._legs[0] = self._legs[0] or ["find"]
        self._start = self._name(self._legs[0][0])
        rules = dict.fromkeys(STAGES[skill].rule for leg in self._legs for skill in leg)
        follow = ", ".join(filter(None, rules)).format(self._draft.users[0])
        start = f"Ask the service: {self._start}" if _is_request(self._start) else f"Start at {self._start}"
        self.prompt = f"Find the flag. {start}" + (f" and follow {follow}." if follow else "")

    def build(self) -> Puzzle:
        draft, locked = self._draft, {}
        bait, *flags = draw_flags(draft.random, self._split, 1 + self._lanes)
        ends, milestones = flags, list[str]()
        for leg in reversed(self._legs[1:]):
            start = self._name(leg[0]) if leg else ""
            reply = _pointer(start) if leg else ends[0]
            milestones = [reply, *self._lay(leg, start, ends), *milestones]
            codes = [f"open {draft.code()}" for _ in range(self._lanes)]
            draft.replies[codes[0]] = reply
            locked[codes[0]], draft.files = dict(sorted(draft.files.items())), {}
            ends = list(map(_pointer, codes))
        milestones = [*self._lay(self._legs[0], self._start, ends), *milestones]
        draft.write("flag.txt", bait)
        files = dict(sorted(draft.files.items()))
        return Puzzle(self.prompt, files, flags[0], tuple(milestones), draft.replies, locked)

    def _name(self, skill: str) -> str:
        return STAGES[skill].name.format(self._draft.stem())

    def _lay(self, leg: list[str], start: str, ends: list[str]) -> list[str]:
        """Builds a leg from its ends back to its start. Lane 0 is the real one; returns its milestones."""
        milestones: list[str] = []
        names, texts = list[str](), ends
        for at, skill in reversed(list(enumerate(leg))):
            stage = STAGES[skill]
            leads = names if stage.names_file else texts
            # A lone archive has one member: decoys left outside it would be known for what they are.
            lanes = 1 if set(leg[:at]) <= {"unpack"} else self._lanes
            names = [self._name(skill) for _ in range(lanes)] if at else [start]
            shown = [
                stage.build(self._draft, name, self._choices(leads, lane)) for lane, name in enumerate(names)
            ]
            milestones.insert(0, shown[0])
            texts = list(map(_pointer, names))
        return milestones

    def _choices(self, leads: list[str], lane: int) -> list[str]:
        others = leads[:lane] + leads[lane + 1 :]
        return [leads[lane], *self._draft.random.sample(others, min(2, len(others)))]


def _with_notes(skills: list[str]) -> list[str]:
    """Adds a plain note wherever a stage must name a file, and what follows is not one."""
    leg = []
    for skill, after in zip(skills, [*skills[1:], None], strict=True):
        if skill:
            needs_note = STAGES[skill].names_file and (after is None or _is_request(STAGES[after].name))
            leg += [skill, "find"] if needs_note else [skill]
    return leg


def _is_request(lead: str) -> bool:
    return " " in lead


def _pointer(lead: str) -> str:
    return f"ask the service: {lead}" if _is_request(lead) else f"look in {lead}"
