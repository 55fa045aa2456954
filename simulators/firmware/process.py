"""A firmware process, which talks through its standard input and output."""

import queue
import shutil
import signal
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from mcu_core.base.errors import MissingToolError
from mcu_simulators.firmware.link import Inbox, Link, Stopped, in_background

_LOG_BYTES = 4096
# harness.h has it too. An emulator may print before it, and a pipe in text mode would change it.
_GREETING = b"\x1a\r\nmcuflow\n"

LogReader = Callable[[IO[bytes]], object]


def start(arguments: Sequence[str], folder: Path, errors: int) -> subprocess.Popen[bytes]:
    """With pipes for its input and output."""
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(arguments, cwd=folder, stdin=pipe, stdout=pipe, stderr=errors)
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise MissingToolError(f"Cannot start {arguments[0]}: {error.strerror}.") from None


def stop(child: subprocess.Popen[bytes], folder: Path, readers: Sequence[threading.Thread]) -> None:
    child.kill()
    child.wait()
    # A wrapper script's own children may hold the pipes open, and a reader with them.
    for reader in readers:
        reader.join(5)
    if not any(reader.is_alive() for reader in readers):
        with suppress(OSError), child:
            pass
    shutil.rmtree(folder, ignore_errors=True)


def _write_all(outbox: queue.SimpleQueue[bytes | None], pipe: IO[bytes]) -> None:
    with suppress(OSError):  # The reader tells how the process ended.
        for data in iter(outbox.get, None):
            pipe.write(data)
            pipe.flush()


def _keep_start(log: bytearray, pipe: IO[bytes]) -> None:
    for line in pipe:
        log += line[: _LOG_BYTES - len(log)]


class Process(Link):
    """Ends when it is closed or collected, or when Python exits.

    `read_log` gets the process's standard error, in a thread that has ended once it is closed.
    """

    def __init__(
        self,
        image: bytes,
        command: Callable[[Path], Sequence[str]],
        read_log: LogReader | None = None,
    ) -> None:
        folder = Path(tempfile.mkdtemp(prefix="mcuflow-"))
        path = folder / "firmware.elf"
        path.write_bytes(image)
        path.chmod(0o700)
        self._child = child = start(command(path), folder, subprocess.PIPE)
        self._outbox = outbox = queue.SimpleQueue[bytes | None]()
        self._log, self._received, self._has_greeted = bytearray(), bytearray(), False
        self._inbox = Inbox[bytes](iter(partial(child.stdout.read1, 2**16), b""))  # type: ignore[union-attr]
        self._log_reader = in_background(read_log or partial(_keep_start, self._log), child.stderr)
        writer = in_background(_write_all, outbox, child.stdin)
        threads = (self._inbox.thread, self._log_reader, writer)

        def end() -> None:
            outbox.put(None)
            stop(child, folder, threads)

        self._end = weakref.finalize(self, end)

    def close(self) -> None:
        self._end()

    def send(self, data: bytes) -> None:
        self._outbox.put(data)

    def receive(self, size: int) -> bytes:
        while not self._has_greeted or len(self._received) < size:
            if (data := self._inbox.take(self)) is None:
                raise Stopped(self._how_it_ended())
            self._received += data
            if not self._has_greeted and _GREETING in self._received:
                self._has_greeted, self._received = True, self._received.partition(_GREETING)[2]
        data = bytes(self._received[:size])
        del self._received[:size]
        return data

    def _how_it_ended(self) -> str:
        status = self._child.wait()
        self._log_reader.join(5)
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        printed = self._log + (b"" if self._has_greeted else self._received)
        lines = printed.decode(errors="replace").splitlines()
        said = [line.strip() for line in lines if line.strip("= ") and "warning:" not in line]
        return f"ended unexpectedly ({': '.join([str(how), *said[:1]])})"
