"""Checks calibration samples, and splits or joins their batches to the model's."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.errors import DataError
from mcu_core.data.fitting import arrange, batch_size, convert
from mcu_core.model.signature import Signature, as_array, is_tensor
from mcu_core.stages.context import Diagnostics


def read_calibration(
    samples: Iterable[Any] | None, signature: Signature, diagnostics: Diagnostics
) -> Calibration:
    if samples is None:
        return []
    if isinstance(samples, str | bytes) or not (
        isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    ):
        raise DataError(
            "Calibration must be an iterable of input tuples, or of tensors for one input, "
            f"not {type(samples).__name__}."
        )
    columns: list[list[Array]] = [[] for _ in signature.inputs]
    for index, sample in enumerate(samples):
        where = f"Calibration sample {index}"
        arrays = _arrays(sample, signature, where)
        for column, spec, array in zip(columns, signature.inputs, arrays, strict=True):
            arrangement = arrange(array.shape, spec, "A calibration sample", diagnostics.warn)
            column.extend(arrangement.to_rows(convert(array, spec, where), spec))
    if not any(columns):
        raise DataError("The calibration data is empty. Give 100 or more typical inputs.")
    inputs = []
    for rows, spec in zip(columns, signature.inputs, strict=True):
        batch = batch_size(spec)
        # A last, partial batch is filled from the first rows.
        batches = [
            np.stack([rows[(start + i) % len(rows)] for i in range(batch)])
            for start in range(0, len(rows), batch)
        ]
        inputs.append([spec.to_physical(values.reshape(spec.shape)) for values in batches])
    if len({len(column) for column in inputs}) > 1:
        raise DataError("The calibration data has more samples of one input than of another.")
    return list(zip(*inputs, strict=True))


def _arrays(sample: Any, signature: Signature, where: str) -> list[Array]:
    names = [spec.name for spec in signature.inputs]
    if isinstance(sample, Mapping) and set(sample) == set(names):
        return [as_array(sample[name]) for name in names]
    arguments = sample if isinstance(sample, tuple | list) else (sample,)
    if len(arguments) == len(names) and all(map(is_tensor, arguments)):
        return [as_array(value) for value in arguments]
    try:
        return signature.logical_inputs(arguments)
    except DataError as error:
        hint = " Leave out the labels." if len(arguments) == len(names) + 1 else ""
        raise DataError(f"{where} does not fit. {error}{hint}") from None
