"""Keeps what is private out of the free text of a file that is meant to be sent to others."""

import os
import re
import secrets
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracegym.evaluation.sharing import short_name
from tracegym.recorders.redaction.detection import kind_named, spans_in
from tracegym.recorders.redaction.placeholders import Key, Known, is_word
from tracegym.recorders.redaction.redactor import Redactor

HIDDEN = "[redacted]"
#: A shorter value of a variable could be an ordinary word.
_SHORTEST = 8
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s")
_FOLDER = re.compile(
    r"(?:(?<![\w./\\<*~-])|(?<=\\[nt])|(?<=file://)|(?<=\s-\w))"
    r"(?:…?(?:/[\w.@+~%-]++)+(?=/)/|[A-Z]:(?:\\++[\w.@+~%$ -]++(?=\\))*+\\++)"
)


class Censor:
    """Hides what `Sharing` withheld, what redaction finds, the values of keys in variables, and folders."""

    def __init__(self, withheld: list[tuple[str, Any]]) -> None:
        lists = [value for key, value in withheld if key.endswith("redact_pattern")]
        # The placeholders need agree with no others, so no key is kept.
        self._redactor = Redactor([each for own in lists for each in own], Key(secrets.token_hex(32)))
        self._in_any, self._in_quotes = Known(), Known()
        for name, value in os.environ.items():
            if len(value) >= _SHORTEST and (kind := kind_named(name)) and spans_in(value, kind):
                for known in () if os.path.lexists(value) else (self._in_any, self._in_quotes):
                    known.add(value, HIDDEN)
        if len((home := Path(os.path.expanduser("~"))).parts) > 2:  # noqa: PTH111 - Path's may raise
            self._in_any.add(str(home), "…")
        for _, value in withheld:
            self.withhold(value)

    def withhold(self, value: Any) -> None:
        """Hide this, and each secret in it, wherever else it turns up."""
        self._redactor.value(value, self._in_quotes)
        for part, stand_in in _parts(value):
            self._in_quotes.add(part, stand_in)
            if not is_word(part):
                self._in_any.add(part, stand_in)

    def text(self, text: str) -> str:
        """For any text. It spares ordinary words, since the sentence may be our own."""
        return _FOLDER.sub("…/", self._redactor.value(text, self._in_any))

    def quotes(self, texts: list[str]) -> list[str]:
        """For what others wrote. Give all of it at once: one text may name a secret that is in another."""
        return [_FOLDER.sub("…/", each) for each in self._redactor.value(texts, self._in_quotes)]


def _parts(value: Any) -> Iterator[tuple[str, str]]:
    """The pieces in which a withheld value may be quoted, each with what takes its place."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(each)
    elif not isinstance(value, str):
        return
    elif value.startswith("cmd:"):
        words = value.split()[1:]
        with suppress(ValueError):
            words += shlex.split(value)[1:]
        yield from ((part, HIDDEN) for word in words for part in (word, word.partition("=")[2]))
    else:
        # Known to the letter, so that a folder with a space in its name goes whole.
        if (folder := re.search(r"(?<![^:=,])/[^/].*/", value)) and folder[0] not in short_name(value):
            yield folder[0], "…/"
        if "\n" in value or not re.match(r"(?:\w+:)?/", value):
            yield from ((each.strip(), HIDDEN) for each in (value, *_SENTENCE_END.split(value)))
