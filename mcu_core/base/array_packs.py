"""The arrays of a saved graph, as one .npz file."""

import io

import numpy as np

from mcu_core.base.arrays import Array


class ArrayPack:
    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}

    def add(self, array: Array) -> str:
        key = f"a{len(self._arrays)}"
        self._arrays[key] = np.asarray(array, order="C")
        return key

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, **self._arrays)
        return buffer.getvalue()


def unpack_arrays(data: bytes) -> dict[str, Array]:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)
