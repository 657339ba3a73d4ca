"""Reads the members of a zip file. Inspect's .eval log is one."""

import copy
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, cast

from tracegym.recorders.formats.files.results import Bad, Found, Reading
from tracegym.recorders.formats.files.streams import Source, Unzstd

Within = Callable[[IO[bytes], str], Iterator[Found | Bad]]

_ZSTANDARD = 93
_UNREADABLE = (zipfile.BadZipFile, OSError, ValueError, RuntimeError, EOFError, lzma.LZMAError)
#: A log that is still being written, or whose run was killed, has only the second.
_HEADERS = ("header.json", "_journal/start.json")
_CHUNKED = re.compile(r"(samples/.*_epoch_\d+)/(.*)", re.DOTALL)


def members(stream: IO[bytes], name: str, reading: Reading, within: Within) -> Iterator[Found | Bad]:
    try:
        archive = zipfile.ZipFile(stream)
    except _UNREADABLE as error:
        yield Bad(name, f"it is a zip file that is cut off or damaged ({error})")
        return
    # A sample that was run again is appended under the same name, and the last one counts.
    files = {each.filename: each for each in archive.infolist() if not each.is_dir()}

    def read(member: str, *, whole: bool = False) -> Iterator[Found | Bad]:
        where, entry = f"{name} ({member})", files[member]
        if whole and entry.file_size > reading.most:
            yield Bad(where, reading.too_large)
        elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, _ZSTANDARD):
            # zipfile puts no bound on what one read of bzip2 or LZMA unpacks.
            yield Bad(where, "it is not compressed with deflate or Zstandard. Unpack the zip file first")
        else:
            try:
                opened = _open(archive, entry)
            except (zipfile.BadZipFile, OSError, RuntimeError, UnicodeError) as error:
                yield Bad(where, "it has a password" if entry.flag_bits & 1 else f"it is damaged ({error})")
            else:
                yield from within(opened, where)

    if not (header := next((each for each in _HEADERS if each in files), None)):
        for member in files:
            if not re.search(r"(^|/)(__MACOSX/|\.DS_Store$)", member):
                yield from read(member)
        return
    log = next(read(header, whole=True), Bad(name, f"its {header} is empty"))
    if isinstance(log, Bad) or not isinstance(log.value, dict) or "eval" not in log.value:
        yield log
        return
    if not (samples := [member for member in files if member.startswith("samples/")]):
        yield log
    for member in samples:
        if not (chunked := _CHUNKED.fullmatch(member)):
            for found in read(member, whole=True):
                sample = {"eval": log.value["eval"], "samples": [found[1]]}
                yield found if isinstance(found, Bad) else Found(found.where, sample)
        elif chunked[2] == "sample.json":
            yield Bad(f"{name} ({chunked[1]})", "the sample is in chunks. Give the log that it was made from")


def _open(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    if entry.compress_type != _ZSTANDARD:
        return archive.open(entry)
    # zipfile knows Zstandard only from Python 3.14 on, so the member is read as it is stored.
    stored = copy.copy(entry)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, entry.compress_size
    del stored.CRC
    return cast("IO[bytes]", Unzstd(Source(archive.open(stored))))
