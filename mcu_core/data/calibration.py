"""Checks calibration samples, and splits or joins their batches to the model's."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.errors import DataError
from mcu_core.data.dataset import Dataset
from mcu_core.data.fitting import arrange, batch_size, convert
from mcu_core.data.sources import Source
from mcu_core.model.build_data import BuildData
from mcu_core.model.signature import Signature, as_array, is_tensor
from mcu_core.stages.context import Diagnostics

B = TypeVar("B", bound=BuildData)


@dataclass(frozen=True)
class CalibrationFiles:
    """Data on disk, which can be read only when the model's inputs are known."""

    source: Source
    preprocess: str | None = None
    subset: int | None = None
    seed: int = 0


def open_calibration(samples: Any, signature: Signature, is_stateful: bool) -> Any:
    """A `Dataset` for a path or for `CalibrationFiles`. Other samples stay as they are."""
    if isinstance(samples, str | os.PathLike):
        return Dataset.open(samples, signature.inputs)
    if not isinstance(samples, CalibrationFiles):
        return samples
    if samples.subset and is_stateful:
        raise DataError("A stateful model needs its samples in sequence. Leave out --subset.")
    dataset = Dataset.open(samples.source, signature.inputs, samples.preprocess)
    return dataset.subset(samples.subset, samples.seed) if samples.subset else dataset


def with_data_format(build: B, samples: Any) -> B:
    """Records how images and sounds were read, so that later commands read theirs alike."""
    if not isinstance(samples, Dataset):
        return build
    inputs = (
        replace(spec, preprocess=read.preprocess, sample_rate=read.sample_rate)
        for spec, read in zip(build.inputs, samples.inputs, strict=True)
    )
    return replace(build, signature=replace(build.signature, inputs=tuple(inputs)))


def read_calibration(
    samples: Iterable[Any] | None, signature: Signature, diagnostics: Diagnostics
) -> Calibration:
    if samples is None:
        return []
    if isinstance(samples, Dataset):
        samples = (sample.inputs for sample in samples)
    if isinstance(samples, str | bytes) or not (
        isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    ):
        raise DataError(
            "Calibration must be a path, or an iterable of input tuples (of tensors, for one "
            f"input), not {type(samples).__name__}."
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
