"""Names a secret by a keyed hash, and remembers it, so that it is also replaced where nothing marks it."""

import hashlib
import hmac
import os
import re
import secrets
import tempfile
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from tracegym.core.errors import InputError, describe, warn

VARIABLE = "TRACEGYM_REDACTION_KEY"
PLACEHOLDER = re.compile(r"\[(?:EMAIL|PASSWORD|SECRET|KEY|TOKEN|PRIVATE_KEY|CUSTOM)_[0-9a-f]{12}\]")
_SHORTEST_KEY = 16
_ID = re.compile("[0-9a-f]{32}")
_SEALED = re.compile("sealed-([0-9a-f]{32})((?:[0-9a-f]{2})*)")
_HEAD = 4
_LONGEST = 4096
# Up to this many beginnings, a search for each is quicker than one pass over the text.
_FEW = 200
#: These end in a letter or a digit, and yet a word may start after them.
_ESCAPE = re.compile(r"(?:\\[nrt]|%[0-9A-F]{2}|\x1b\[[\d;]*m|^-p)\Z")


class Key:
    """The one given, or that of the environment, or else the user's own, which is made on first use."""

    def __init__(self, given: str = "") -> None:
        path, text = _path(), given or os.environ.get(VARIABLE, "").strip()
        source, text = (VARIABLE, text) if text else (str(path), _kept_in(path))
        if len(text) < _SHORTEST_KEY:
            raise InputError(
                f"The key in {source} has under {_SHORTEST_KEY} characters, so it could be guessed. "
                "Put the output of `openssl rand -hex 32` there."
            )
        self._key = _bytes(text)

    @classmethod
    def existing(cls) -> Self | None:
        """None if the user has no key yet, and so has redacted nothing."""
        return cls() if os.environ.get(VARIABLE, "").strip() or os.access(_path(), os.R_OK) else None

    def digest(self, text: str, purpose: str = "placeholder") -> str:
        return hmac.new(self._key, _bytes(f"{purpose}:{text}"), "sha256").hexdigest()

    def placeholder(self, secret: str, kind: str) -> str:
        return f"[{kind.upper()}_{self.digest(secret)[:12]}]"

    def seal(self, text: str) -> str:
        """The same for one text, and only this key opens it. The text's hash is the nonce, as in SIV."""
        nonce = self.digest(text, "nonce")[:32]
        return f"sealed-{nonce}{self._masked(_bytes(text), nonce).hex()}"

    def unseal(self, text: str) -> str:
        """What this key did not seal is returned as it is."""
        if found := _SEALED.fullmatch(text):
            with suppress(UnicodeError):
                opened = self._masked(bytes.fromhex(found[2]), found[1]).decode(errors="surrogatepass")
                return opened if self.seal(opened) == text else text
        return text

    def keyed(self, id: str) -> str:
        """An id that may be a hash of secrets, enciphered and marked with a "k". Any other stays as it is."""
        return f"{self._permuted(id, range(4))}k" if _ID.fullmatch(id) else id

    def unkeyed(self, id: str) -> str:
        return self._permuted(id[:-1], range(3, -1, -1)) if id[-1:] == "k" and _ID.fullmatch(id[:-1]) else id

    def _permuted(self, id: str, rounds: range) -> str:
        """A Feistel network, which the same rounds undo in reverse. Unlike `seal`, it keeps an id short."""
        left, right = int(id[:16], 16), int(id[16:], 16)
        for number in rounds:
            left, right = right, left ^ int(self.digest(f"{number} {right}", "id")[:16], 16)
        return f"{right:016x}{left:016x}"

    def _masked(self, data: bytes, nonce: str) -> bytes:
        mask = hashlib.shake_256(self.digest(nonce, "mask").encode()).digest(len(data))
        return bytes(one ^ other for one, other in zip(data, mask, strict=True))


class Placeholders:
    """Those that a text has already, which are never redacted again."""

    def __init__(self, text: str) -> None:
        self._spans = [found.span() for found in PLACEHOLDER.finditer(text)]

    def within(self, start: int, end: int) -> list[tuple[int, int]]:
        """The ones that this range touches."""
        first = bisect_right(self._spans, start, key=lambda span: span[1])
        return self._spans[first : bisect_left(self._spans, end, key=lambda span: span[0])]


def _path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(folder, "tracegym", "redaction.key")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@cache
def _kept_in(path: Path) -> str:
    fresh = secrets.token_hex(32)
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Linked into place whole, so that processes which start together agree on one key.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
                print(fresh, file=file, flush=True)
                os.link(file.name, path)
        return path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        warn(
            f"The key for placeholders cannot be kept in {path} ({describe(error)}). Secrets are still "
            f"redacted, but another process will name them differently. Set {VARIABLE} to prevent that."
        )
        return fresh


def is_word(secret: str) -> bool:
    """Whether it may also be an ordinary word or number, as `admin` and `2024` may."""
    return len(secret) < 6 or (len(secret) < 12 and (secret.replace("_", "").isalpha() or secret.isdigit()))


class Known:
    """Each spelling of a secret, with its placeholder. Past `limit`, the stalest is forgotten."""

    def __init__(self, limit: int | None = None) -> None:
        self.placeholders: dict[str, str] = {}
        self._lengths: dict[str, Counter[int]] = {}
        self._limit = limit

    def add(self, spelling: str, placeholder: str) -> None:
        if spelling not in self.placeholders:
            self._count(spelling, 1)
        self.placeholders[spelling] = self.placeholders.pop(spelling, placeholder)
        if self._limit and len(self.placeholders) > self._limit:
            del self.placeholders[oldest := next(iter(self.placeholders))]
            self._count(oldest, -1)

    def places(self, text: str, *, words: bool) -> Iterator[tuple[int, int]]:
        """A secret that may be a word counts only with `words`, and not as part of a longer one."""
        for start in self._starts(text):
            for length in self._lengths[text[start : start + _HEAD]]:
                found = text[start : (end := start + length)]
                if end > len(text) or found not in self.placeholders:
                    continue
                before = text[max(start - 24, 0) : start]
                joined = (before[-1:].isalnum() and not _ESCAPE.search(before)) or text[
                    end : end + 1
                ].isalnum()
                if not is_word(found) or (words and not joined):
                    yield start, end

    def _starts(self, text: str) -> Iterator[int]:
        if len(self._lengths) > min(_FEW, len(text)):
            yield from (at for at in range(len(text)) if text[at : at + _HEAD] in self._lengths)
            return
        for head in self._lengths:
            at = -1
            while (at := text.find(head, at + 1)) >= 0:
                yield at

    def _count(self, spelling: str, change: int) -> None:
        if _HEAD <= len(spelling) <= _LONGEST:
            lengths = self._lengths.pop(spelling[:_HEAD], Counter())
            lengths[len(spelling)] += change
            if left := +lengths:
                self._lengths[spelling[:_HEAD]] = left
