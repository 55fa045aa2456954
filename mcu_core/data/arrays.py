"""Reads parts of .npy and .npz files, so that memory does not grow with the file."""

import math
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from mcu_core.base import limits
from mcu_core.base.arrays import Array, Shape
from mcu_core.base.errors import DataError

_DAMAGE = (
    ValueError, TypeError, EOFError, OSError, SyntaxError, TokenError, RuntimeError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@dataclass(frozen=True)
class StoredArray:
    """`read(start, count)` gives elements in row-major order, as a 1-D array."""

    where: str
    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]
    flat: bool = False  # a table, whose rows are flattened samples

    @classmethod
    def of(cls, values: Array, where: str) -> "StoredArray":
        return cls(where, values.shape, values.dtype, lambda at, n: values.flat[at : at + n])

    def read_all(self) -> Array:
        return self.read(0, math.prod(self.shape)).reshape(self.shape)


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or not NumPy data ({error})"
        raise DataError(f"Cannot read {where}: {cause}. Save it again with NumPy.") from None


def parse_npy(reopen: Callable[[], IO[bytes]], size: int, where: str) -> StoredArray:
    """`reopen` gives a stream at the start of `size` bytes of .npy data."""
    with _reading(where):
        stream = reopen()
        version = npy.read_magic(stream)
        if version == (1, 0):
            shape, fortran, dtype = npy.read_array_header_1_0(stream)
        else:
            shape, fortran, dtype = npy.read_array_header_2_0(stream)
        offset = stream.tell()
    if dtype.hasobject:
        raise DataError(f"{where} holds pickled objects, which are never read. Save plain numbers.")
    nbytes = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or dtype.itemsize == 0 or dtype.shape or offset + nbytes > size:
        raise DataError(f"{where} is truncated or damaged: it cannot hold {shape}. Save it again.")

    def read(start: int, count: int) -> Array:
        with _reading(where):
            stream = reopen()
            stream.seek(offset + start * dtype.itemsize)
            return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)

    if fortran and len(shape) > 1:  # Its samples are interleaved, so it is read whole.
        limits.check_size(where, nbytes, limits.MAX_DATA_BYTES, DataError, "Save it in C order.")
        return StoredArray.of(read(0, math.prod(shape)).reshape(shape, order="F"), where)
    return StoredArray(where, shape, dtype, read)


class _Window:
    """A file that is open only while it is read, since a folder may hold many thousands."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def seek(self, position: int) -> None:
        self._position = position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._position)
            data = file.read(count)
        self._position += len(data)
        return data


def open_npy(path: Path) -> StoredArray:
    def reopen() -> Any:
        return _Window(path)

    with _reading(str(path)):
        return parse_npy(reopen, path.stat().st_size, str(path))


def open_npz(path: Path) -> dict[str, StoredArray]:
    def member(info: zipfile.ZipInfo) -> StoredArray:
        where = f"'{info.filename.removesuffix('.npy')}' in {path}"
        fix = "Save it as a .npy, or as a folder of them."
        limits.check_size(where, info.file_size, limits.MAX_DATA_BYTES, DataError, fix)
        # Unpacked once, since a seek backwards in an archive reads it again from the start.
        spool = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the array.

        def rewound() -> IO[bytes]:
            spool.seek(0)
            return spool

        weakref.finalize(rewound, spool.close)
        with archive.open(info) as stream:
            shutil.copyfileobj(stream, spool)
        return parse_npy(rewound, spool.tell(), where)

    with _reading(str(path)), zipfile.ZipFile(path) as archive:
        members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
        if not members:
            raise DataError(f"{path} holds no arrays. Save it with numpy.savez.")
        return {info.filename.removesuffix(".npy"): member(info) for info in members}
