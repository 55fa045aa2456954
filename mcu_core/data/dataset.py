"""A model's samples, read one at a time."""

import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError, warn
from mcu_core.data.arrays import StoredArray
from mcu_core.data.columns import Column, array_column, image_column, sound_column
from mcu_core.data.fitting import arrange, batch_size, row_shape
from mcu_core.data.labels import number_labels
from mcu_core.data.sources import Source, open_source
from mcu_core.model.memory_format import TensorSpec
from mcu_core.model.signature import as_array, is_tensor


@dataclass(frozen=True)
class Sample:
    """One inference's inputs. Rows of the batch past `rows` only fill it up."""

    inputs: tuple[Array, ...]
    labels: Array | None
    rows: int


@dataclass(frozen=True)
class Dataset:
    """Samples fitted to a model's inputs. Open one with `Dataset.open`."""

    _columns: Sequence[Column]
    _indices: Sequence[int]
    labels: Array | None = None
    classes: tuple[str, ...] = ()

    @classmethod
    def open(
        cls, data: Any, inputs: Sequence[TensorSpec], preprocess: str | None = None
    ) -> "Dataset":
        """`data` is a path, an array of samples, a dict like a .npz, or an iterable of samples."""
        if isinstance(data, Dataset):
            return data
        source = as_source(data)
        if source.images or source.sounds:
            if len(inputs) != 1:
                raise DataError(
                    f"Images and sounds can feed one input, and the model has {len(inputs)}. "
                    "Use a .npz."
                )
            read = image_column if source.images else sound_column
            columns = [read(source, inputs[0], preprocess)]
        else:
            assigned = _assign(source, inputs)
            columns = [array_column(parts, spec, preprocess) for parts, spec in assigned]
        if len({column.samples for column in columns}) > 1:
            counts = ", ".join(f"{column.samples} of '{column.spec.name}'" for column in columns)
            raise DataError(f"{source.where} has {counts}. Give as many samples of each input.")
        labels, classes = _labels(source, columns[0]), source.classes
        if labels is not None and labels.dtype.kind in "US":
            labels, classes = number_labels(labels.astype(str).tolist(), source.where, warn)
        return cls(columns, range(columns[0].samples), labels, classes)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The model's inputs, with the preprocessing and the sample rate of these samples."""
        return tuple(column.spec for column in self._columns)

    def subset(self, count: int, seed: int = 0) -> "Dataset":
        """A seeded choice of samples, in their original order."""
        if count < 1 or seed < 0:
            raise DataError("A subset needs at least one sample, and a seed that is not negative.")
        chosen = np.sort(np.random.default_rng(seed).permutation(len(self))[:count])
        return dataclasses.replace(self, _indices=[self._indices[index] for index in chosen])

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Sample]:
        total, batch = self._columns[0].rows, batch_size(self._columns[0].spec)
        for index in self._indices:
            start = index * batch
            labels = None if self.labels is None else self.labels[start : start + batch]
            inputs = tuple(_batch(column, index) for column in self._columns)
            yield Sample(inputs, labels, min(batch, total - start))


def _batch(column: Column, index: int) -> Array:
    batch, last = batch_size(column.spec), column.rows - 1
    rows = [column.row(min(index * batch + offset, last)) for offset in range(batch)]
    return np.stack(rows).reshape(column.spec.shape)


def as_source(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return open_source(data, warn)
    if is_tensor(data):
        data = {"": data}
    if isinstance(data, Mapping):
        arrays = {
            key: StoredArray.of(as_array(x), f"The data {key}".strip()) for key, x in data.items()
        }
        return Source.of(arrays, "The data")
    samples = [sample if isinstance(sample, tuple | list) else (sample,) for sample in data]
    if len({len(sample) for sample in samples}) != 1:
        raise DataError("The data is empty, or its samples differ in their number of inputs.")
    parts = {
        f"input{index}": [StoredArray.of(as_array(x), "A sample") for x in column]
        for index, column in enumerate(zip(*samples, strict=True))
    }
    return Source("The data", parts)


def keys_in_order(keys: Sequence[str], names: Sequence[str]) -> list[str] | None:
    """The key of each input, if they are its name or are numbered, as arr_0 and arr_1 are."""
    if names and set(names) <= set(keys):
        return list(names)
    if len(keys) == 1:
        return list(keys)
    matches = [re.fullmatch(r"(.*?)([0-9]+)", key) for key in keys]
    if len({match and match[1] for match in matches}) == 1 and all(matches):
        return [match[0] for match in sorted(filter(None, matches), key=lambda m: int(m[2]))]
    return None


def _assign(
    source: Source, inputs: Sequence[TensorSpec]
) -> list[tuple[list[StoredArray], TensorSpec]]:
    keys, names = list(source.arrays), [spec.name for spec in inputs]
    first = source.arrays[keys[0]][0]
    if first.flat and len(inputs) > 1:
        return _split_table(first, inputs)
    ordered = keys_in_order(keys, names)
    if ordered is None or len(ordered) != len(inputs):
        fitting = [[key for key in keys if _fits(source.arrays[key][0], spec)] for spec in inputs]
        ordered = [found[0] for found in fitting if len(found) == 1]
    if len(set(ordered)) != len(inputs):
        found = f"the arrays {', '.join(keys)}" if keys != [""] else "one array"
        raise DataError(
            f"{source.where} has {found}, but the model takes {len(inputs)} input(s). "
            f"Give a .npz with the keys {', '.join(names)}, and optionally labels."
        )
    return [(source.arrays[key], spec) for key, spec in zip(ordered, inputs, strict=True)]


def _fits(array: StoredArray, spec: TensorSpec) -> bool:
    try:
        arrange(array.shape, spec, array.where, lambda message: None)
    except DataError:
        return False
    return True


def _split_table(
    table: StoredArray, inputs: Sequence[TensorSpec]
) -> list[tuple[list[StoredArray], TensorSpec]]:
    """A table holds several inputs side by side."""
    sizes = [math.prod(row_shape(spec)) for spec in inputs]
    if sum(sizes) != table.shape[1]:
        raise DataError(
            f"{table.where} has {table.shape[1]} columns, but the model's inputs take "
            f"{' + '.join(map(str, sizes))} values. Put them side by side, or use a .npz."
        )
    pieces = np.split(table.read_all(), np.cumsum(sizes)[:-1], axis=1)
    arrays = [
        dataclasses.replace(StoredArray.of(piece, table.where), flat=True) for piece in pieces
    ]
    return [([array], spec) for array, spec in zip(arrays, inputs, strict=True)]


def _labels(source: Source, column: Column) -> Array | None:
    labels, rows = source.labels, column.rows
    if labels is None:
        return None
    is_cut_up = bool(source.images or source.sounds) and labels.size == len(column.counts)
    if source.labels_by_file or is_cut_up:
        return np.repeat(labels, column.counts)
    if labels.ndim == 2 and len(labels) == rows != labels.size:
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        labels = labels.argmax(axis=1) if one_hot else labels
    if labels.size != rows:
        raise DataError(
            f"{source.where} has {rows} samples, and labels of shape {labels.shape}. "
            "Give one class index for each sample."
        )
    return labels.ravel()
