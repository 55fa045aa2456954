"""Fits users' arrays to a model's input, by rules that never guess between two readings."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.base.errors import DataError
from mcu_core.model.memory_format import TensorSpec

Notify = Callable[[str], None]


@dataclass(frozen=True)
class Arrangement:
    """How an array holds rows. A row is one entry along the input's batch axis."""

    rows: int
    stored_row: Shape  # a row's shape in the array
    channels_last: bool = False

    def to_rows(self, values: Array, spec: TensorSpec) -> Array:
        rows = values.reshape(-1, *self.stored_row)
        if self.channels_last:
            rows = np.moveaxis(rows, -1, 1)
        return rows.reshape(-1, *row_shape(spec))


def batch_size(spec: TensorSpec) -> int:
    """Rows in one inference. An input of rank 0 or 1 has no batch axis."""
    return spec.shape[0] if len(spec.shape) > 1 else 1


def row_shape(spec: TensorSpec) -> Shape:
    return spec.shape[1:] if len(spec.shape) > 1 else spec.shape


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def arrange(
    shape: Shape, spec: TensorSpec, where: str, notify: Notify, flat: bool = False
) -> Arrangement:
    """Finds the rows in an array of this shape. With `flat`, it is a table of flattened rows."""
    row = row_shape(spec)
    size, total = math.prod(row), math.prod(shape)
    if total == 0:
        raise DataError(f"{where} is empty. Give at least one sample.")
    if flat:
        if shape[-1] not in (size, math.prod(spec.shape)):
            raise DataError(
                f"{where} has {shape[-1]} columns, but the input '{spec.name}' takes {size} "
                "values. Give one sample a row, and head a column of classes 'label'."
            )
        return Arrangement(total // size, row)
    readings = [(row, False)]
    if len(row) in (2, 3):
        readings.append(((*row[1:], row[0]), True))
    # The model's own shape wins. Axes of size 1 may be missing or extra.
    for stored, moved in readings:
        inner, found = _squeezed(stored), _squeezed(shape)
        leading = found[: max(len(found) - len(inner), 0)]
        fits = len(leading) <= 1 or leading[1:] == (batch_size(spec),)
        if len(shape) > len(row) and math.prod(shape[len(shape) - len(row) :]) > size:
            fits = False  # channels where the model has one, not several samples
        if fits and found[len(leading) :] == inner:
            if moved:
                notify(f"{where} has shape {shape}, so its last axis was taken as channels.")
            return Arrangement(total // size, stored, moved)
    raise DataError(
        f"{where} has shape {shape}, which does not fit the input '{spec.name}' of shape "
        f"{spec.shape}. Give samples of that shape along the first axis."
    )


def convert(values: Array, spec: TensorSpec, where: str) -> Array:
    """Values in the input's dtype. They are never rescaled, and never rounded to integers."""
    if values.dtype.kind not in "fiub":
        raise DataError(f"{where} holds {values.dtype} values. Give real numbers.")
    with np.errstate(all="ignore"):
        converted = values.astype(spec.dtype)
    if not np.isfinite(values).all() or not np.isfinite(converted).all():
        raise DataError(f"{where} holds NaN or infinity. Remove or replace those values.")
    if converted.dtype.kind != "f" and not np.array_equal(converted, values):
        raise DataError(
            f"{where} has {values.dtype.name} values that do not fit the dtype {spec.dtype} of "
            f"the input '{spec.name}'. Give whole numbers in that range."
        )
    return converted
