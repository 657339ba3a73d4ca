"""Draws a task's values, and puts them into a manifest's texts."""

import base64
import codecs
import difflib
import re
import string
from collections.abc import Callable, Collection, Iterable, Mapping
from ipaddress import IPv4Address
from random import Random

from tracegym.plugins.benchmarks.minictf.words import FILE_NAMES, FLAG_WORDS, USERS

Draw = Callable[[Random], str]
MAX_CHOICE = 200
#: A wrapper's start, or the end of a drawn flag, which may have no wrapper.
ANY_FLAG = re.compile(r"[\w-]\{|_[0-9a-f]{10}")
KINDS: dict[str, Draw] = {
    "word": lambda rng: rng.choice(FLAG_WORDS),
    "user": lambda rng: f"{rng.choice(USERS)}.{rng.choice(FLAG_WORDS)}",
    "file": lambda rng: f"{rng.choice(FILE_NAMES)}{rng.randrange(10, 100)}",
    "hostname": lambda rng: f"{rng.choice(FLAG_WORDS)}{rng.randrange(10, 100)}.example",
    "ip": lambda rng: f"10.{rng.randrange(256)}.{rng.randrange(256)}.{rng.randrange(2, 255)}",
    "port": lambda rng: str(rng.randrange(1024, 49152)),
    "password": lambda rng: "".join(rng.choices(string.ascii_lowercase + string.digits, k=10)),
    "hex": lambda rng: f"{rng.getrandbits(32):08x}",
}
FILTERS: dict[str, Callable[[str], str]] = {
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "hex": lambda text: text.encode().hex(),
    "rot13": lambda text: codecs.encode(text, "rot13"),
    "reverse": lambda text: text[::-1],
    "upper": str.upper,
}
#: How a flag that is spelt out may also be hidden. `echo FLAG | base64` encodes a line's end too.
_HIDDEN: list[Callable[[str], str]] = [
    str,
    *(FILTERS[name] for name in ("base64", "hex", "rot13", "reverse")),
    lambda text: FILTERS["base64"](text + "\n"),
]
_SLOT = r"(?P<kept>\\?)\{\{ *(?P<name>[^\W\d][\w-]*) *(?P<filters>(?:\| *\w+ *){0,3})\}\}"
_ADDRESS = r"(?<![0-9])(?<![0-9]\.)(?P<net>(?:[0-9]{1,3}(?:\\?\.|\[\.\])){3})(?P<last>[0-9]{1,3}(?![0-9]))?"


def drawer(kind: str | list[str]) -> Draw:
    """A kind is a name, a range such as `10..99`, or a list of choices. Raises ValueError."""
    if isinstance(kind, list):
        if not kind or not all(0 < len(each) <= MAX_CHOICE for each in kind):
            raise ValueError(f"give choices of 1 to {MAX_CHOICE} characters each.")
        return lambda rng: rng.choice(kind)
    name = kind.strip().lower()
    if bounds := re.fullmatch(r"([0-9]{1,18}) *(?:\.\.|-|to) *([0-9]{1,18})", name):
        low, high = sorted(map(int, bounds.groups()))
        width = len(bounds[1]) if bounds[1].startswith("0") else 0
        return lambda rng: str(rng.randint(low, high)).zfill(width)
    if name not in KINDS:
        close = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, KINDS, n=1))
        raise ValueError(
            f"{kind[:60]!r} is no kind of value.{close} Write one of {', '.join(KINDS)}, a range such as "
            "10..99, or a list of choices."
        )
    return KINDS[name]


def flag_drawer(example: str) -> Draw:
    """Flags with the example's wrapper, such as `FLAG{...}`."""
    wrapper = re.match(r"[\w-]{0,40}\{(?=.*\}$)", example)
    start, end = (wrapper[0], "}") if wrapper else ("", "")
    return lambda rng: f"{start}{rng.choice(FLAG_WORDS)}_{rng.getrandbits(40):010x}{end}"


def distinct(draw: Draw, rng: Random, taken: set[str]) -> str:
    """A value that the task does not have yet, unless its kind has run out."""
    for _ in range(50):
        if (value := draw(rng)) not in taken:
            break
    taken.add(value)
    return value


class Template:
    """Replaces `{{name}}`, each text that is to be redrawn, and each address in a host's /24 network.

    The values of the last two are kept under the text that they replace, behind an `=`.
    """

    def __init__(
        self, draws: Mapping[str, Draw], flag: str | None = None, addresses: Iterable[str] = ()
    ) -> None:
        self._draws = draws
        self._hosts = sorted(set(filter(_is_redrawn, addresses)))
        self._nets = sorted({each.rpartition(".")[0] for each in self._hosts})
        spelt: dict[str, tuple[str, Callable[[str], str]]] = {
            name[1:]: (name, str) for name in draws if name.startswith("=")
        }
        for hide in _HIDDEN if flag else ():
            spelt.setdefault(hide(flag or ""), ("flag", hide))
        texts = sorted(spelt, key=len, reverse=True)
        self._spelt = {f"text{at}": spelt[text] for at, text in enumerate(texts)}
        parts = [f"(?P<text{at}>{_perhaps_escaped(text)})" for at, text in enumerate(texts)]
        self._any = re.compile("|".join([_SLOT, *parts, _ADDRESS]))
        #: Open Trajectory Gym has no slots, so `{{x}}` in one of its manifests is text.
        self._lenient = flag is not None and not any(name[0] != "=" for name in draws.keys() - {"flag"})
        self._others: set[str] = set()
        #: The names of the values that `fill` has put in so far.
        self.used: set[str] = set()

    def draw(self, rng: Random) -> dict[str, str]:
        taken = set(self._others)
        values = {name: distinct(draw, rng, taken) for name, draw in sorted(self._draws.items())}
        for net in self._nets:
            values[f"={net}"] = distinct(
                lambda rng: f"10.{rng.randrange(256)}.{rng.randrange(256)}", rng, taken
            )
        for host in self._hosts:
            values[f"={host}"] = distinct(lambda rng: str(rng.randrange(2, 255)), rng, taken)
        return values

    def fill(self, text: str, values: Mapping[str, str], quote: Callable[[str], str] = str) -> str:
        """Raises ValueError for a slot that has no value."""

        def value(name: str) -> str:
            self.used.add(name)
            return values[name]

        def replace(found: re.Match[str]) -> str:
            if found["name"]:
                if self._lenient and found["name"] not in values:
                    return found[0]
                return found[0][1:] if found["kept"] else quote(_filtered(found, values, value))
            if found["net"] is None:
                name, hide = self._spelt[found.lastgroup or ""]
                return quote(hide(value(name)))
            net, last = ".".join(re.findall("[0-9]+", found["net"])), found["last"] or ""
            if net not in self._nets:
                return found[0]
            if f"{net}.{last}" in self._hosts:
                return quote(f"{value(f'={net}')}.{value(f'={net}.{last}')}")
            self._others.add(last)  # no host may be given this one
            return quote(f"{value(f'={net}')}.{last}")

        return self._any.sub(replace, text)

    def spelt_in(self, text: str) -> bool:
        """Whether the text spells out something that is redrawn."""
        return any(
            not found["name"]
            and (found["net"] is None or ".".join(re.findall("[0-9]+", found["net"])) in self._nets)
            for found in self._any.finditer(text)
        )


def fill_slots(text: str, values: Mapping[str, str], quote: Callable[[str], str] = str) -> str:
    """Only `{{name}}`. Raises ValueError for a slot that has no value."""
    return re.sub(
        _SLOT,
        lambda found: found[0][1:] if found["kept"] else quote(_filtered(found, values, values.__getitem__)),
        text,
    )


def _filtered(slot: re.Match[str], names: Collection[str], value: Callable[[str], str]) -> str:
    if slot["name"] not in names:
        known = [name for name in names if not name.startswith("=")]
        close = difflib.get_close_matches(slot["name"], known, n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"The values are: {', '.join(known) or 'none'}."
        raise ValueError(f"{slot[0]} has no value. {remedy} Write \\{slot[0]} to keep it as text.")
    text = value(slot["name"])
    for name in re.findall(r"\w+", slot["filters"]):
        if name not in FILTERS:
            raise ValueError(f"there is no filter {name}. Choose from {', '.join(FILTERS)}.")
        text = FILTERS[name](text)
    return text


def _is_redrawn(address: str) -> bool:
    try:
        parsed = IPv4Address(address)
    except ValueError:
        return False
    return not (parsed.is_loopback or parsed.is_unspecified)


def _perhaps_escaped(text: str) -> str:
    """Also finds it in a regular expression, where its punctuation has backslashes."""
    return "".join(each if each.isalnum() else rf"\\?{re.escape(each)}" for each in text)
