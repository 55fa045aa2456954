"""Writes that either happen whole or leave the disk as it was."""

import ctypes
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from mcu_core.base.errors import McuError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def sibling(path: Path) -> Path:
    """An unused hidden name on the same file system."""
    return path.with_name(f".{path.name[:64]}.{secrets.token_hex(6)}.tmp")


@contextmanager
def replacing(path: Path, exclusive: bool = False) -> Iterator[IO[bytes]]:
    """A file that becomes `path` once the block ends well. With `exclusive`, only a new one."""
    draft = sibling(path.absolute())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
        with locked(path.parent):
            if exclusive and path.exists():
                raise McuError(f"Another run has written {path}. Give each run its own folder.")
            draft.replace(path)
    except OSError as error:
        raise McuError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other mcuflow processes out of a folder, where the file system can lock one."""
    descriptor = None
    try:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def exchange(first: Path, second: Path) -> None:
    """Swaps two folders: in one step on Linux, and elsewhere by renames that undo on failure."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    if rename and rename(*paths, _RENAME_EXCHANGE) == 0:
        return
    aside = sibling(second)
    second.rename(aside)
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)
