"""Turns the bytes of a user's file into text. A library names the encoding, and Python decodes it."""

import io
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from tracegym.core.errors import InputError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
#: Why JSON is refused where `is_undecoded` holds.
UNDECODED = "is not UTF-8 or UTF-16 text, or has a \\x escape, which JSON lacks"


class Decoded(NamedTuple):
    #: Every line ends in a line feed.
    text: str
    #: It was read as Windows-1252, which bytes cannot prove: other old encodings look the same.
    guessed: bool


def read_bytes(path: str | os.PathLike[str], most: int, remedy: str) -> bytes:
    """A whole file of at most `most` bytes. `remedy` says what to do about a larger one."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(most + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}. Check the path and its permissions.") from error
    if len(data) > most:
        raise InputError(f"{path} is larger than {most >> 20} MiB. {remedy}")
    return data


def decode(name: str, data: bytes, save_as: str = "UTF-8 text") -> Decoded:
    """A whole file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or in Windows-1252."""
    import chardet

    found = chardet.detect(
        data.rstrip(b"\x1a"),
        include_encodings=("ascii", *_UNICODE, "cp1252"),
        max_bytes=len(data) + 1,
        compat_names=False,
    )
    encoding = found["encoding"] or "utf-8"  # it names none if there are many control characters
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise InputError(
            f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as {save_as}."
        ) from error
    # Files that were joined have a mark each. Some programs end one with padding, or DOS's end-of-file mark.
    text = re.sub("(?m)^\ufeff+", "", text).rstrip("\0\x1a")
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise InputError(f"{name} is not text: line {line} has a NUL character. Save it as {save_as}.")
    return Decoded(text, guessed=encoding == "cp1252" and not text.isascii())


def decode_json(stream: io.BufferedReader) -> io.TextIOWrapper:
    """JSON of any size, decoded as it is read.

    A bad byte becomes an escape that `json` refuses, so it spoils its own record and no other.
    """
    return io.TextIOWrapper(stream, json_encoding(stream.peek(4)[:4]), "backslashreplace")


def json_encoding(start: bytes) -> str:
    """JSON is always Unicode, and its first four bytes say which. So it needs none of chardet's models."""
    return json.detect_encoding(start if any(start) else b"")  # a crash can leave zeros in place of a line


def is_undecoded(error: Exception) -> bool:
    """Whether parsing the text of `decode_json` stopped at a bad byte."""
    return isinstance(error, json.JSONDecodeError) and error.doc.startswith("\\x", error.pos)
