"""Streams of bytes that are read only forwards, and that tell when they are cut off or damaged."""

import io
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import zstandard

_START_BYTES = 16


class Source(io.RawIOBase):
    """A stream whose `start` has been looked at. Damage ends it, so that what came before is still read."""

    def __init__(self, stream: IO[bytes]) -> None:
        # `read` would throw away what it had unpacked when it meets the damage.
        self._read: Callable[[int], bytes] = getattr(stream, "read1", stream.read)
        self._waiting = b""
        self.damage: str | None = None
        start = b""
        while len(start) < _START_BYTES and (more := self.read(_START_BYTES - len(start))):
            start += more
        self.start = self._waiting = start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        size = len(buffer)
        piece, self._waiting = self._waiting[:size], self._waiting[size:]
        if not piece and not self.damage:
            try:
                piece = self._read(size)
            except (EOFError, OSError, zlib.error, zipfile.BadZipFile) as error:
                self.damage = str(error)
        buffer[: len(piece)] = piece
        return len(piece)


class Unzstd:
    """Frame after frame. Unlike the library's own reader, it notices a frame that is cut off."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._frame: Any = None
        self._packed, self._unpacked = b"", memoryview(b"")

    def read(self, size: int) -> bytes:
        while not self._unpacked:
            # 256 bytes unpack to 8 MiB at most.
            if not (packed := self._packed or self._source.read(256)):
                if self._frame:
                    raise EOFError("the compressed data ends early")
                return b""
            frame = self._frame or zstandard.ZstdDecompressor().decompressobj()
            try:
                self._unpacked = memoryview(frame.decompress(packed))
            except zstandard.ZstdError as error:
                raise OSError(str(error)) from error
            self._frame, self._packed = (None, frame.unused_data) if frame.eof else (frame, b"")
        piece, self._unpacked = self._unpacked[:size], self._unpacked[size:]
        return bytes(piece)
