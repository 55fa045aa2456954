"""A firmware process, and the two named pipes that lead to it."""

import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from mcu_core.base.errors import MissingToolError

_LOG_BYTES = 4096


class Stopped(Exception):
    """The firmware did not finish a request. The text completes "The firmware ..."."""


def _clean_up(folder: Path, pipes: list[int], children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        with child:
            child.kill()
    for pipe in pipes:
        os.close(pipe)
    shutil.rmtree(folder, ignore_errors=True)


class Process:
    """Ends when it is closed or collected, or when Python exits."""

    def __init__(self, image: bytes, command: Callable[[Path], Sequence[str]]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="mcuflow-"))
        pipes: list[int] = []
        children: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(self, _clean_up, folder, pipes, children)
        for name in ("requests", "replies"):
            os.mkfifo(folder / name)
            # Holding both ends keeps either side from blocking in `open`.
            pipes.append(os.open(folder / name, os.O_RDWR | os.O_NONBLOCK))
        self._requests, self._replies = pipes
        path = folder / "firmware.elf"
        path.write_bytes(image)
        path.chmod(0o700)
        arguments = command(path)
        try:
            self._child = subprocess.Popen(
                arguments,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            self.close()
            raise MissingToolError(f"Cannot start {arguments[0]}: {error.strerror}.") from None
        children.append(self._child)
        self._log = b""
        self.allow(0)

    def allow(self, seconds: float) -> None:
        """Sets how long the transfers from now on may take together."""
        self._allowed, self._deadline = seconds, time.monotonic() + seconds

    def send(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            self._wait(self._requests, select.POLLOUT)
            left = left[os.write(self._requests, left) :]

    def receive(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            self._wait(self._replies, select.POLLIN)
            data += os.read(self._replies, min(size - len(data), 2**16))
        return bytes(data)

    def _wait(self, pipe: int, event: int) -> None:
        assert self._child.stdout is not None
        log = self._child.stdout.fileno()
        poll = select.poll()
        poll.register(pipe, event)
        poll.register(log, select.POLLIN)
        while True:
            seconds = self._deadline - time.monotonic()
            ready = dict(poll.poll(1000 * min(max(seconds, 0), 3600)))
            if pipe in ready:
                return
            if log in ready:
                if not (text := os.read(log, _LOG_BYTES)):
                    raise Stopped(self._how_it_ended())
                self._log = (self._log + text)[:_LOG_BYTES]
            if seconds <= 0:
                raise Stopped(
                    f"gave no answer for {self._allowed:g} s (if it is only slow, "
                    "raise the option timeout)"
                )

    def _how_it_ended(self) -> str:
        status = self._child.wait()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        lines = self._log.decode(errors="replace").splitlines()
        said = [line.strip() for line in lines if line.strip("= ") and "warning:" not in line]
        return f"ended unexpectedly ({': '.join([str(how), *said[:1]])})"
