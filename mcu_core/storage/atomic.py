"""Writes that either happen whole or leave the disk as it was."""

import ctypes
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from mcu_core.base.errors import McuError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_DRAFT_NAME = re.compile(r"\..+\.[0-9a-f]{12}\.tmp")


def _sibling(path: Path, suffix: str) -> Path:
    """An unused hidden name on the same file system."""
    return path.with_name(f".{path.name[:48]}.{secrets.token_hex(6)}.{suffix}")


@contextmanager
def draft_of(path: Path, is_folder: bool = False) -> Iterator[Path]:
    """A hidden, empty file or folder beside `path`, which is removed when the block ends.

    It is locked meanwhile. A killed process loses its locks, which is how its drafts are known.
    """
    draft = _sibling(path.absolute(), "tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with locked(path.parent):
            draft.mkdir() if is_folder else draft.touch()
            stack.enter_context(locked(draft))
            stack.callback(_remove, draft)
        yield draft


def remove_abandoned_drafts(folder: Path) -> None:
    """Removes what killed saves left in a folder."""
    with locked(folder):
        for draft in folder.glob(".*.tmp"):
            if _DRAFT_NAME.fullmatch(draft.name):
                with locked(draft, wait=False) as is_abandoned:
                    if is_abandoned:
                        _remove(draft)


def _remove(draft: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


@contextmanager
def replacing(path: Path, exclusive: bool = False) -> Iterator[IO[bytes]]:
    """A file that becomes `path` once the block ends well. With `exclusive`, only a new one."""
    with writing(path), draft_of(path) as draft:
        if not exclusive:  # New files come by the thousand, and each would list their folder.
            remove_abandoned_drafts(path.parent)
        with draft.open("wb") as file:
            yield file
        with locked(path.parent):
            if exclusive and path.exists():
                raise McuError(f"Another run has written {path}. Give each run its own folder.")
            draft.replace(path)


@contextmanager
def writing(path: Path, kind: type[McuError] = McuError) -> Iterator[None]:
    """Turns the file system's refusals, such as a name that is too long, into one clear error."""
    try:
        yield
    except OSError as error:
        raise kind(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Keeps other mcuflow processes out, where the file system can. Yields whether it did."""
    descriptor, is_held = None, False
    try:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(path, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        yield is_held
    finally:
        if descriptor is not None:
            os.close(descriptor)


def exchange(first: Path, second: Path) -> None:
    """Swaps two folders: in one step on Linux, and elsewhere by renames that undo on failure."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    if rename and rename(*paths, _RENAME_EXCHANGE) == 0:
        return
    aside = _sibling(second, "old")  # not a draft: for a moment it is the only copy
    second.rename(aside)
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)
