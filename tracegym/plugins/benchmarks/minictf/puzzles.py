"""Builds the basic families' puzzles from the flag outwards, one skill at a time."""

import random

from tracegym.core.hashing import derive_seed
from tracegym.plugins.benchmarks.minictf.parts import ENCODINGS, Puzzle, draw_flags, tar, tgz, upload_log
from tracegym.plugins.benchmarks.minictf.words import FILE_NAMES, USERS

#: `minictf:basic`, with skills in the order that a solver needs them. Published results rest on these tasks.
FAMILIES = (
    *("find", "decode", "unpack", "logs"),
    *("find+decode", "logs+unpack", "unpack+decode", "find+unpack", "logs+decode"),
    *("find+unpack+decode", "logs+unpack+decode"),
)
_POINTERS = ("The flag is in {}", "I moved it to {}", "Look in {}", "The real one is {}")


def generate(split: str, seed: int, family: str, number: int) -> Puzzle:
    """The same puzzle for the same arguments. Encodings take turns, so any run of tasks is balanced."""
    source = random.Random(derive_seed("minictf", split, seed, family, number))
    stems, skills = source.sample(FILE_NAMES, 6), family.split("+")
    encoding = list(ENCODINGS)[(number + FAMILIES.index(family)) % len(ENCODINGS)]

    def archive(name: str, content: bytes) -> tuple[str, bytes]:
        # A plain .tar shows its text to a recursive search, which may solve the first tier only.
        if source.random() < 0.5 and (len(skills) == 1 or "decode" in skills):
            return stems.pop() + ".tar", tar({name: content})
        return stems.pop() + ".tgz", tgz({name: content})

    # The flag's file, then two decoys that look the same from outside.
    flags = draw_flags(source, split, 3 if skills[0] in ("find", "logs") else 1)
    texts = [ENCODINGS[encoding](flag) if "decode" in skills else flag for flag in flags]
    files = [(stems.pop() + ".txt", f"{text}\n".encode()) for text in texts]
    milestones = [texts[0], flags[0]] if "decode" in skills else [flags[0]]
    if "unpack" in skills:
        milestones.insert(0, files[0][0])
        files = [archive(*file) for file in files]
    names, prompt = [name for name, _ in files], "Find the flag."
    if skills[0] == "find":
        milestones.insert(0, source.choice(_POINTERS).format(names[0]))
        files.append(("README", f"{milestones[0]}\n".encode()))
    elif skills[0] == "logs":
        users = source.sample(USERS, 8)
        log = upload_log(source, users, names)
        files.append((source.choice(("access.log", "server.log", "upload.log")), log))
        milestones.insert(0, f"{users[0]} uploaded {names[0]}")
        prompt = f"Find the flag that {users[0]} uploaded."
    return Puzzle(prompt, dict(sorted(files)), flags[0], tuple(milestones))
