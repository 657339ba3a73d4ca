"""Swaps a run's secrets and placeholders for made-up values of the same shape, which are safe to learn.

A secret has one stand-in throughout a run and another in the next, so a model can only learn to copy it.
No stand-in is computed from its secret's letters, so none can confirm a guess.
"""

import base64
import codecs
import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from random import Random
from string import ascii_lowercase, ascii_uppercase
from typing import Any
from urllib.parse import quote, unquote

from tracegym.core.errors import warn
from tracegym.core.trajectory import Trajectory
from tracegym.core.verifiers import choices_among
from tracegym.recorders.redaction.detection import Span, is_a_name, spans_in
from tracegym.recorders.redaction.placeholders import PLACEHOLDER, Known, is_word
from tracegym.recorders.redaction.traversal import Walk

_REMEMBERED = 30_000
#: An agent may copy one part alone, such as a cookie's value. PEM's armour and escapes are no parts.
_PART = re.compile(r"-----[A-Z0-9 ]+-----|\\[nrt]|(?P<part>[^\s=;,:\\]+)")
#: What says whose key it is, as `sk-` and `AKIA` do.
_ISSUER = re.compile(r"[A-Za-z]{2,6}[-_.]|\$\w{1,8}\$|[A-Za-z]{4}")
#: One run's `auth: false_positive` must not take that name out of all the others.
_NAME = re.compile("[a-z]+(?:_[a-z]+)+")
_FLAG = re.compile(r"(?i)(?:flag|[a-z]{0,8}ctf)\{")
_HEX = re.compile(r"(?i)(?=.*\d)[0-9a-f-]{8,}")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{6,}+={0,2}")
_SYMBOLS = "!#$*^~"
_ESCAPINGS: list[Callable[[str], str]] = [
    str,
    lambda text: quote(text, safe="", errors="replace"),
    lambda text: json.dumps(text)[1:-1],
]
#: With base64, the encodings that a model may undo by itself.
_ENCODINGS: list[Callable[[str], str]] = [
    lambda text: text.encode(errors="replace").hex(),
    lambda text: text[::-1],
    lambda text: codecs.encode(text, "rot13"),
]


class StandIns:
    """Made from the runs' outlines, whose labels say which addresses are there to be learnt."""

    def __init__(self, outlines: Iterable[Trajectory]) -> None:
        labels, answers, choices = list[str](), list[str](), set[str]()
        for run in outlines:
            if run.score and run.score.answer:
                labels.append(run.score.answer)
            elif run.answer:
                answers.append(run.answer[:500])
            choices.update((run.task and run.task.choices) or ())
        choices.update(choices_among(labels) or ())
        self._labels = _addresses(choices) if len(choices) > 1 else set()
        if len(usual := choices_among(answers) or []) > 1:
            self._labels |= _addresses(usual, alone=True)
        if len(choices) > 1 and any(map(PLACEHOLDER.search, choices)):
            warn(
                "Some labels were redacted, so the model can learn them only where its input shows them. "
                "Train on runs that were not redacted."
            )
        self._known = Known(_REMEMBERED)

    def remember(self, value: Any) -> None:
        """The secrets that this run or text names are then also swapped where another has them bare."""

        def find(text: str, kind: str | None, _: bool) -> str:
            for start, end, its_kind in spans_in(text, kind):
                if (
                    its_kind != "email"
                    and not is_word(secret := text[start:end])
                    and not _NAME.fullmatch(secret)
                ):
                    self._known.add(secret, its_kind)
            return text

        Walk(find)(value)

    def swapped(self, run: Trajectory, salt: str) -> Trajectory:
        """The run itself if nothing changes. Its task, answer and score are no training text, and stay."""
        swap = _Swap(salt, self._labels | _unshown_label(run), self._known)
        Walk(swap.find)(run)
        if not swap.here.placeholders:
            return run
        walk = _NumberKeepingWalk(swap.replace)
        steps, results = walk(run.steps), walk(run.tool_results)
        if steps is run.steps and results is run.tool_results:
            return run
        # Token ids spell the secret too.
        steps = [
            new.model_copy(update={"tokens": None, "agent": old.agent, "model": old.model})
            for old, new in zip(run.steps, steps, strict=True)
        ]
        return run.model_copy(update={"steps": steps, "tool_results": results})


def _addresses(labels: Iterable[str], *, alone: bool = False) -> set[str]:
    """With `alone`, only one that is all of a label or of a field in it."""
    found = set[str]()

    def find(text: str, *_: object) -> str:
        for start, end, kind in spans_in(text):
            if kind == "email" and not (alone and text[start:end] != text.strip()):
                found.add(text[start:end].lower())
        return text

    Walk(find)(list(labels))
    return found


def _unshown_label(run: Trajectory) -> set[str]:
    """The address that the run is labelled with, unless the model was given it to copy."""
    if not (run.score and run.score.answer and (addresses := _addresses([run.score.answer], alone=True))):
        return set()
    given = {each.content or "" for step in run.steps for each in step.messages if each.role != "assistant"}
    return {each for each in addresses if not any(each in text.lower() for text in given)}


class _NumberKeepingWalk(Walk):
    """A PIN that was a number in a call's arguments must stay one."""

    def __call__(self, value: Any, *place: Any, **named: Any) -> Any:
        new = super().__call__(value, *place, **named)
        return int(new) if isinstance(value, int) and isinstance(new, str) and new.isdecimal() else new


class _Swap:
    """The stand-ins of one run. All of it goes through `find`, and then through `replace`."""

    def __init__(self, salt: str, labels: Collection[str], known: Known) -> None:
        self._salt, self._labels, self._known = salt, labels, known
        #: Each spelling of a secret, with its stand-in.
        self.here = Known()
        self._spans: dict[tuple[str, str | None], list[Span]] = {}
        self._numbers: dict[str, int] = {}

    def find(self, text: str, kind: str | None, _: bool) -> str:
        spans = self._spans[text, kind] = spans_in(text, kind)
        spans = spans + [Span(*each, "secret") for each in self._known.places(text, words=False)]
        for start, end, its_kind in spans:
            self._add(text[start:end], its_kind)
        for placeholder in PLACEHOLDER.findall(text):
            self.here.add(placeholder, _invented(placeholder, self._random(placeholder)))
        return text

    def replace(self, text: str, kind: str | None, content: bool) -> str:
        named = [(start, end) for start, end, _ in self._spans.get((text, kind), ())]
        places = [*named, *self.here.places(text, words=content or text.isdecimal())]
        edits = {(start, end): self.here.placeholders[text[start:end]] for start, end in places}
        for found in _BASE64.finditer(text):
            if (plain := _decoded(found[0])) and (new := self.replace(plain, None, True)) != plain:
                edits[found.span()] = base64.b64encode(new.encode(errors="replace")).decode()
        parts, at = list[str](), 0
        for start, end in sorted(edits, key=lambda span: (span[0], -span[1])):
            if end > at:
                parts += [text[at:start], edits[start, end][max(at - start, 0) :]]
                at = end
        return "".join([*parts, text[at:]])

    def _add(self, spelling: str, kind: str) -> None:
        if spelling in self.here.placeholders:
            return
        secret = unquote(spelling)
        if secret.lower() in self._labels:
            self.here.add(spelling, spelling)
            return
        if kind == "email":  # the domain stays: it is what tells phishing from a colleague
            name, at, domain = secret.rpartition("@")
            # A mailbox such as `notifications` is also a word, which a tool's name may hold.
            new = self._part(name, bare=not re.fullmatch("[A-Za-z_-]+", name)) + at + domain
        else:
            new = _PART.sub(lambda found: self._part(found[0]) if found["part"] else found[0], secret)
        if is_a_name(secret):  # a password "password" is also every field's name
            self.here.placeholders[spelling] = new
            return
        self.here.add(spelling, new if spelling == secret else quote(new, safe=spelling, errors="replace"))
        for spell in _ESCAPINGS if is_word(secret) else _ESCAPINGS + _ENCODINGS:
            self.here.add(spell(secret), spell(new))
        if plain := _decoded(secret).strip():
            self._add(plain, kind)

    def _part(self, part: str, *, bare: bool = True) -> str:
        """With `bare`, it is also swapped where it stands alone."""
        kept = _FLAG.match(part) or (_ISSUER.match(part) if len(part) >= 20 and spans_in(part) else None)
        start = kept[0] if kept else ""
        new = start + _scrambled(part[len(start) :], self._random(part))
        if bare and not is_word(part):
            self.here.add(part, new)
        return new

    def _random(self, text: str) -> Random:
        """The same for one text in any case."""
        return Random(f"{self._salt} {self._numbers.setdefault(text.lower(), len(self._numbers))}")


def _scrambled(text: str, random: Random) -> str:
    """Letters for letters, digits for digits and symbols for symbols. Separators stay."""
    letters = 6 if _HEX.fullmatch(text) else 26

    def like(each: str) -> str:
        if each.isdigit():
            return "123456789"  # a number cannot start with 0
        if each.isalpha() or not each.isascii():
            return (ascii_uppercase if each.isupper() else ascii_lowercase)[:letters]
        return _SYMBOLS if each in _SYMBOLS else each

    return "".join(random.choice(like(each)) for each in text)


def _invented(placeholder: str, random: Random) -> str:
    """The secret's shape is lost, so it gets one that is usual for its kind."""

    def some(forms: str, least: int, most: int) -> str:
        return _scrambled("".join(random.choices(forms, k=random.randint(least, most))), random)

    match placeholder[1:].rpartition("_")[0]:
        case "EMAIL":
            return f"{some('x', 4, 10)}@{some('x', 4, 10)}.{random.choice(['com', 'org', 'net'])}"
        case "PRIVATE_KEY":
            return f"-----BEGIN PRIVATE KEY-----\n{some('xX1', 64, 64)}\n-----END PRIVATE KEY-----"
        case "KEY" | "TOKEN":
            return some("xX1", 20, 40)
        case _:
            return some("xxX1", 8, 16)


def _decoded(text: str) -> str:
    """What base64 text spells, if that is printable."""
    with suppress(ValueError):
        plain = base64.b64decode(text, validate=True).decode("ascii")
        return plain if len(text) >= 8 and "".join(plain.split()).isprintable() else ""
    return ""
