"""Cuts a long recording into the hops that a streaming build takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcu_core.base.errors import DataError, warn
from mcu_core.data.arrays import StoredArray
from mcu_core.data.dataset import Dataset, as_source
from mcu_core.model.build_data import BuildData
from mcu_core.model.memory_format import TensorSpec


def samples_for(build: BuildData, data: Any, preprocess: str | None = None) -> Dataset:
    """As `Dataset.open`. For a streaming build, `data` may also be a recording of any length."""
    if (streaming := build.streaming) and not isinstance(data, Dataset):
        source = as_source(data)
        specs = [build.inputs[index] for index in streaming.inputs]
        arrays = {
            key: [_in_hops(part, specs, streaming.axis, len(build.inputs) == 1) for part in parts]
            for key, parts in source.arrays.items()
        }
        data = dataclasses.replace(source, arrays=arrays, is_stream=True)
    return Dataset.open(data, build.inputs, preprocess)


def _in_hops(
    array: StoredArray, specs: Sequence[TensorSpec], axis: int, only_input: bool
) -> StoredArray:
    """A recording has an input's shape, but for its length. Any other array is left as it is."""
    for spec in specs:
        before = [size for size in spec.shape[:axis] if size != 1]
        frame = [*before, *(size for size in spec.shape[axis + 1 :] if size != 1)]
        shape, hop = [size for size in array.shape if size != 1], spec.shape[axis]
        # A table has a row for each frame.
        time = 0 if array.flat else len(before)
        if len(shape) <= time or shape[time] <= hop:
            continue
        others = [*shape[:time], *shape[time + 1 :]]
        if others != frame and not (array.flat and np.prod(others) == np.prod(frame)):
            continue
        frames = np.moveaxis(array.read_all().reshape(shape), time, 0)
        count, left = divmod(len(frames), hop)
        if left:
            warn(f"The last {left} frame(s) of {array.where} do not fill a hop, and were left out.")
        hops = frames[: count * hop].reshape(
            count, hop, *spec.shape[:axis], *spec.shape[axis + 1 :]
        )
        return StoredArray.of(np.moveaxis(hops, 1, axis + 1), array.where)
    if not array.flat and not any(_holds_hops(array, spec) for spec in specs) and only_input:
        wanted = ", ".join(
            "frames" if at == axis else str(n) for at, n in enumerate(specs[0].shape)
        )
        raise DataError(
            f"{array.where} has shape {array.shape}, but this build streams. Give one recording "
            f"of shape ({wanted}), or its hops one after another."
        )
    return array


def _holds_hops(array: StoredArray, spec: TensorSpec) -> bool:
    hop, shape = ([size for size in each if size != 1] for each in (spec.shape, array.shape))
    return hop in (shape, shape[1:])
