"""Takes the shapes that a model file leaves open from the first calibration sample."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcu_core.base.errors import warn
from mcu_core.data.calibration import CalibrationFiles
from mcu_core.data.example import first_samples, readings_of
from mcu_core.data.sources import open_source
from mcu_core.stages.importer import OpenShapesError


def example_for(error: OpenShapesError, calibration: Any) -> tuple[Any, ...] | None:
    """None if the data does not tell. An iterator is left alone, as it can be read only once."""
    if isinstance(calibration, Sequence) and not isinstance(calibration, str) and calibration:
        first = calibration[0]
        return tuple(first) if isinstance(first, tuple | list) else (first,)
    if isinstance(calibration, str | os.PathLike):
        calibration = CalibrationFiles(open_source(calibration, warn))
    if not isinstance(calibration, CalibrationFiles):
        return None
    firsts = first_samples(calibration.source, list(error.shapes), calibration.preprocess)
    example = {}
    for (name, sizes), samples in zip(error.shapes.items(), firsts, strict=False):
        shapes = [tuple(reading.shape) for reading in readings_of(samples)]
        shapes += [(s[0], *s[2:], s[1]) for s in shapes if len(s) == 4]  # images as NHWC
        if not (fitting := [shape for shape in shapes if _fits(shape, sizes)]):
            return None
        example[name] = np.zeros(fitting[0])
    return (example,)


def _fits(shape: Sequence[int], sizes: Sequence[int | None] | None) -> bool:
    if sizes is None:
        return True
    pairs = zip(sizes, shape, strict=False)
    return len(sizes) == len(shape) and all(size in (None, given) for size, given in pairs)
