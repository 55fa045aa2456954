"""The Python side of a build's `link/<name>_link.c`, which describes the frames."""

import secrets
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum, IntFlag
from typing import NamedTuple

from mcu_simulators.firmware.link import Link, Stopped

_MAGIC = 0xA7F1
_UNKNOWN = 0xFFFFFFFF
_Request = IntEnum("_Request", "HELLO IDENTIFY LOCATE WRITE READ INIT INVOKE RESUME")
_Reply = IntEnum("_Reply", "DONE LAYER GARBLED", start=64)
_GREETINGS = 4
_GARBLED = "has a link that garbles bytes (check the wiring and the baud rate)"
COUNTERS = (None, "the DWT cycle counter", "SysTick")


class Flag(IntFlag):
    NONE = 0
    MEASURE = 1
    STOP_AFTER_LAYERS = 2


class Frame(NamedTuple):
    kind: int
    small: int
    first: int
    second: int


class Inference(NamedTuple):
    status: int
    cycles: int | None
    counter: str | None


class Board:
    """Each method raises Stopped if the link fails. `patience` is the seconds for one answer.

    Data moves in pieces of at most `chunk` bytes, each of which is answered before the next.
    """

    def __init__(self, link: Link, patience: float, chunk: int) -> None:
        self.link, self.patience, self.chunk = link, patience, chunk

    def greet(self, may_be_busy: bool) -> bool:
        """Returns whether the firmware can stop after each layer.

        Running firmware may print, start late, or be halfway through an earlier computer's request.
        """
        attempts, nonces = _GREETINGS if may_be_busy else 1, []
        for attempt in range(attempts):
            nonces.append(secrets.randbits(32))
            self.link.allow(self.patience / attempts)
            self.link.send(bytes(self.chunk + 4 if attempt else 0))
            self._send(_Request.HELLO, first=nonces[-1])
            with suppress(*([Stopped] if may_be_busy else [])):
                window = self.link.receive(16)
                while (frame := _parse(window)) is None or frame.first != nonces[-1]:
                    if frame and frame.first in nonces:  # It is alive, but slow.
                        self.link.allow(self.patience)
                    window = window[1:] + self.link.receive(1)
                return bool(frame.small)
        raise Stopped(
            f"gave no answer for {self.patience:g} s (check that it calls link_serve in a loop, "
            "and the port and its baud rate)"
        )

    def identity(self) -> int:
        frame = self._ask(_Request.IDENTIFY)
        return frame.first | frame.second << 32

    def offset(self, is_output: bool, index: int) -> int:
        return self._ask(_Request.LOCATE, is_output, index).first

    def init(self) -> None:
        self._ask(_Request.INIT)

    def write(self, offset: int, data: bytes, in_state: bool = False) -> None:
        for start in range(0, len(data), self.chunk):
            piece = data[start : start + self.chunk]
            checked = piece + struct.pack("<I", zlib.crc32(piece))
            self._ask(_Request.WRITE, in_state, offset + start, len(piece), checked)

    def read(self, offset: int, size: int, in_state: bool = False) -> bytes:
        data = b""
        while count := min(size - len(data), self.chunk):
            checksum = self._ask(_Request.READ, in_state, offset + len(data), count).first
            piece = self.link.receive(count)
            if zlib.crc32(piece) != checksum:
                raise Stopped(_GARBLED)
            data += piece
        return data

    def invoke(
        self, flags: Flag, seconds: float, after_layer: Callable[[int, int | None], None]
    ) -> Inference:
        """`after_layer` gets each layer's index and cycles, and may read memory."""
        self._send(_Request.INVOKE, first=flags)
        while True:
            self.link.allow(seconds)
            frame = self._reply()
            cycles = None if frame.second == _UNKNOWN else frame.second
            if frame.kind == _Reply.DONE:
                return Inference(frame.first, cycles, COUNTERS[frame.small])
            after_layer(frame.first, cycles)
            self._send(_Request.RESUME)

    def _ask(
        self, kind: _Request, small: int = 0, first: int = 0, second: int = 0, data: bytes = b""
    ) -> Frame:
        self.link.allow(self.patience)
        self._send(kind, small, first, second)
        self.link.send(data)
        return self._reply()

    def _send(self, kind: _Request, small: int = 0, first: int = 0, second: int = 0) -> None:
        start = struct.pack("<HBBII", _MAGIC, kind, small, first, second)
        self.link.send(start + struct.pack("<I", zlib.crc32(start)))

    def _reply(self) -> Frame:
        frame = _parse(self.link.receive(16))
        if frame is None or frame.kind not in (_Reply.DONE, _Reply.LAYER):
            raise Stopped(_GARBLED)
        return frame


def _parse(data: bytes) -> Frame | None:
    magic, *fields, checksum = struct.unpack("<HBBIII", data)
    return Frame(*fields) if (magic, checksum) == (_MAGIC, zlib.crc32(data[:12])) else None
