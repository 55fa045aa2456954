"""Compiler outputs by the hash of what made them, shared safely between processes."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

_LIMIT_BYTES = 512 * 2**20
# One store in so many, as decided by its key, also removes the least recently used entries.
_PRUNE_EVERY = 64


def digest(parts: Iterable[str | bytes]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = os.fsencode(part)
        hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.hexdigest()


def cache_folder() -> Path:
    if chosen := os.environ.get("MCU_CACHE"):
        return Path(chosen).absolute() / "firmware"
    return platformdirs.user_cache_path("mcuflow").absolute() / "firmware"


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, or else those of `make`. A broken cache only costs time."""
    entry = cache_folder() / f"{key}.entry"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            entry.touch()
            return stored[32:]
    data = make()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=entry.parent, suffix=".entry", delete=False) as file:
            file.write(hashlib.sha256(data).digest() + data)
        Path(file.name).replace(entry)
        if int(key, 16) % _PRUNE_EVERY == 0:
            prune(_LIMIT_BYTES)
    return data


def prune(limit_bytes: int) -> None:
    entries = [(path.stat(), path) for path in cache_folder().glob("*.entry")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > limit_bytes:
            path.unlink(missing_ok=True)
