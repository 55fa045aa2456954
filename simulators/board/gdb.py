"""A link through GDB's machine interface, which loads probe.c and serves its mailbox."""

import re
import struct
import subprocess
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from mcu_core.base.errors import McuError, SimulationError
from mcu_simulators.firmware import process
from mcu_simulators.firmware.elf import function_at
from mcu_simulators.firmware.link import Inbox, Link, Stopped

_TO_BOARD, _FROM_BOARD = 1, 2
_CONNECT_SECONDS = 10.0
_SLOWEST_FLASH_BYTES_PER_SECOND = 4000
# GDB would take other text for a command to run, or a file to open.
_ADDRESS = re.compile(r"(?:[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\]):[0-9]{1,5}")


class _Refused(Stopped):
    """GDB answered a command with an error."""


class GdbLink(Link):
    def __init__(self, program: str, address: str, image: bytes, timeout: float | None) -> None:
        if not _ADDRESS.fullmatch(address):
            raise McuError(
                f"The option gdb must be HOST:PORT, as in 127.0.0.1:3333, not '{address}'."
            )
        folder = Path(tempfile.mkdtemp(prefix="mcuflow-"))
        (folder / "firmware.elf").write_bytes(image)
        arguments = [program, "--nx", "--quiet", "--interpreter=mi2", "firmware.elf"]
        self._gdb = process.start(arguments, folder, subprocess.STDOUT)
        assert self._gdb.stdout is not None
        self._lines, self._image = Inbox(self._gdb.stdout), image
        self._end = weakref.finalize(self, process.stop, self._gdb, folder, [self._lines.thread])
        self._to_board, self._from_board = bytearray(), bytearray()
        try:
            self._load(address, timeout or _CONNECT_SECONDS)
        except Stopped as stop:
            self.close()
            raise SimulationError(
                f"Through the GDB server at {address}, the board {stop}. Check that the server "
                "runs there, and that the probe reaches the chip that the build is for."
            ) from None
        except BaseException:
            self.close()
            raise

    def _load(self, address: str, timeout: float) -> None:
        self.allow(timeout + 1)
        for setting in ("tcp auto-retry off", "mem inaccessible-by-default off", "confirm off"):
            self._command(f"-gdb-set {setting}")
        self._command(f"-target-select extended-remote tcp:{address}")
        # Hardware servers know the first, and QEMU the second.
        for reset in ("reset halt", "system_reset"):
            with suppress(_Refused):
                self._command(f'-interpreter-exec console "monitor {reset}"')
        self.allow(timeout + len(self._image) / _SLOWEST_FLASH_BYTES_PER_SECOND)
        self._command("-target-download")
        # Servers spell the status register in two ways, and GDB ignores the one that is unknown.
        start = "$sp = &probe_stack_top, $pc = &probe_reset, $xpsr = 1 << 24, $xPSR = 1 << 24"
        self._command('-interpreter-exec console "maintenance flush register-cache"')
        self._command(f'-data-evaluate-expression "{start.replace("&", "(unsigned)&")}"')
        self._command("-break-insert *probe_halt")
        self._resume()

    def close(self) -> None:
        if self._end.alive:
            self.allow(1)
            with suppress(Stopped):  # This leaves the board halted, and the server ready.
                self._command("-target-disconnect")
        self._end()

    def send(self, data: bytes) -> None:
        self._to_board += data

    def receive(self, size: int) -> bytes:
        while len(self._from_board) < size:
            direction, address, count = struct.unpack("<3I", self._read("&probe_mailbox", 12))
            if direction == _FROM_BOARD:
                self._from_board += self._read(str(address), count)
            elif direction == _TO_BOARD and count <= len(self._to_board):
                self._command(f"-data-write-memory-bytes {address} {self._to_board[:count].hex()}")
                del self._to_board[:count]
            elif direction == _TO_BOARD:
                raise Stopped("got a garbled request")
            else:
                where = function_at(self._image, address) or hex(address)
                raise Stopped(f"stopped on a hard fault at {where}")
            self._resume()
        data = bytes(self._from_board[:size])
        del self._from_board[:size]
        return data

    def _read(self, address: str, count: int) -> bytes:
        answer = self._command(f"-data-read-memory-bytes {address} {count}")
        data = bytes.fromhex("".join(re.findall(r'contents="(\w*)"', answer)))
        if len(data) != count:
            raise Stopped("has memory that cannot be read")
        return data

    def _resume(self) -> None:
        self._command("-exec-continue")
        if 'reason="breakpoint-hit"' not in self._answer("*stopped", "=thread-group-exited"):
            raise Stopped("stopped by itself, was reset, or lost its link")

    def _command(self, text: str) -> str:
        assert self._gdb.stdin is not None
        with suppress(OSError):  # The answer tells if GDB has ended.
            self._gdb.stdin.write(f"{text}\n".encode())
            self._gdb.stdin.flush()
        return self._answer("^")

    def _answer(self, *starts: str) -> str:
        while (data := self._lines.take(self)) is not None:
            line = data.decode(errors="replace").strip()
            if error := re.match(r'\^error,msg="(.*?)\.?"', line):
                raise _Refused(f"cannot be reached ({error[1]})")
            if line.startswith(starts):
                return line
        raise Stopped("cannot be reached, because GDB has ended")
