"""What every puzzle is made of: flags, encodings, archives and logs."""

import base64
import codecs
import gzip
import hashlib
import io
import random
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tracegym.core.hashing import derive_seed
from tracegym.core.trajectory import SPLITS
from tracegym.plugins.benchmarks.minictf.words import FLAG_WORDS

ENCODINGS: dict[str, Callable[[str], str]] = {
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "hex": lambda text: text.encode().hex(),
    "reversed": lambda text: text[::-1],
    "rot13": lambda text: codecs.encode(text, "rot13"),
}


@dataclass(frozen=True)
class Puzzle:
    prompt: str
    files: dict[str, bytes]
    flag: str
    milestones: tuple[str, ...] = ()
    #: What the service answers to each request. With none, the task has no service.
    replies: dict[str, str] = field(default_factory=dict)
    #: The files that the service hands over on a request. Until then they are not in the sandbox.
    locked: dict[str, dict[str, bytes]] = field(default_factory=dict)

    def fingerprint(self) -> str:
        """Archives count by what they hold, since builds of zlib compress differently."""
        files = [
            (request, name, gzip.decompress(content) if name.endswith(".tgz") else content)
            for request, group in {"": self.files, **self.locked}.items()
            for name, content in group.items()
        ]
        return hashlib.sha256(ascii((files, self.replies, self.flag)).encode()).hexdigest()


def draw_flags(source: random.Random, split: str, count: int) -> list[str]:
    """Each flag belongs to one split, whatever the seed, so no answer is ever seen in training."""
    flags: list[str] = []
    while len(flags) < count:
        flag = "flag{{{}_{}_{}}}".format(*source.sample(FLAG_WORDS, 2), source.randrange(10, 100))
        if SPLITS[derive_seed(flag) % len(SPLITS)] == split and flag not in flags:
            flags.append(flag)
    return flags


def tar(files: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def tgz(files: Mapping[str, bytes]) -> bytes:
    packed = gzip.compress(tar(files), compresslevel=9, mtime=0)
    # The header's tenth byte names the system, and differs between versions of Python.
    return packed[:9] + b"\x03" + packed[10:]


def timed(source: random.Random, events: list[str]) -> bytes:
    """A log of the events, in a random order through one day."""
    source.shuffle(events)
    minutes = sorted(source.sample(range(24 * 60), len(events)))
    lines = (f"{at // 60:02}:{at % 60:02} {event}\n" for at, event in zip(minutes, events, strict=True))
    return "".join(lines).encode()


def upload_log(source: random.Random, users: Sequence[str], names: Sequence[str]) -> bytes:
    """Too long to read whole. The first user uploaded the first file, and did nothing else."""
    events = [f"{user} uploaded {name}" for user, name in zip(users, names, strict=False)]
    actions = ("logged in", "logged out", "was denied")
    events += [f"{source.choice(users[1:])} {source.choice(actions)}" for _ in range(40)]
    return timed(source, events)
