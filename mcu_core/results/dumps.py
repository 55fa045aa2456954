"""Reads outputs from any kind of file as a stream of iterations, for `mcu compare`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.base.errors import DataError
from mcu_core.base.paths import given_path
from mcu_core.data.arrays import StoredArray, open_npy, open_npz
from mcu_core.model.memory_format import TensorSpec
from mcu_core.results.iteration import IterationResult
from mcu_core.results.runs import RunResults

Specs = Sequence[TensorSpec] | None


def open_runs(paths: Sequence[Path], specs: Specs) -> list[Iterator[RunResults]]:
    """`specs` are a build's outputs. They, or else the other file, say what one iteration is."""
    for path in paths:
        if not given_path(path, DataError).exists():
            raise DataError(f"{path} does not exist. Name results, a .npy, a .npz or a .bin.")
    shapes = {spec.name: spec.shape for spec in specs or ()}
    saved = [path for path in paths if path.suffix.lower() not in (".npy", ".npz", ".bin")]
    if not shapes and 0 < len(saved) < len(paths):
        for _, iterations in next(RunResults.load_streaming(saved[0]), RunResults()):
            shapes |= {name: array.shape for each in iterations for name, array in each.items()}
    return [
        RunResults.load_streaming(path)
        if path in saved
        else _as_runs(
            path, _read_raw(path, specs) if _is_raw(path) else _read_arrays(path, shapes, specs)
        )
        for path in paths
    ]


def _is_raw(path: Path) -> bool:
    return path.suffix.lower() == ".bin"


def _as_runs(path: Path, outputs: Iterator[dict[str, Array]]) -> Iterator[RunResults]:
    for each in outputs:
        yield RunResults([(path.name, [IterationResult(each, runner_name=path.name)])])


def _read_raw(path: Path, specs: Specs) -> Iterator[dict[str, Array]]:
    """A dump of target memory: for each inference, every output in order."""
    if specs is None:
        raise DataError(f"{path} holds raw bytes. Pass --build DIR, which says what they mean.")
    size, each = path.stat().st_size, sum(spec.nbytes for spec in specs)
    if size == 0 or size % each:
        raise DataError(
            f"{path} has {size} bytes, and one inference's outputs take {each}. "
            "Dump every output whole, in order."
        )
    with path.open("rb") as file:
        for _ in range(size // each):
            yield {s.name: s.to_logical(s.decode(s.from_bytes(file.read(s.nbytes)))) for s in specs}


def _iteration_shape(shape: Shape, expected: Shape | None) -> Shape:
    """One iteration of an array that holds one, stacks several, or joins them on the batch axis."""
    if expected is None:
        return (1, *shape[1:]) if len(shape) > 1 else shape
    joined = len(shape) == len(expected) > 0 and shape[1:] == expected[1:]
    if shape[1:] == expected or (joined and shape[0] % max(expected[0], 1) == 0):
        return expected
    return expected if (1, *shape) == expected else shape


def _read_arrays(
    path: Path, shapes: Mapping[str, Shape], specs: Specs
) -> Iterator[dict[str, Array]]:
    arrays = {"output0": open_npy(path)} if path.suffix.lower() == ".npy" else open_npz(path)
    numbered = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    if len(arrays) == len(shapes) and (numbered or len(arrays) == 1):
        arrays = dict(zip(shapes, arrays.values(), strict=True))
    each = {name: _iteration_shape(array.shape, shapes.get(name)) for name, array in arrays.items()}
    counts = {math.prod(a.shape) // max(math.prod(each[name]), 1) for name, a in arrays.items()}
    if len(counts) > 1:  # The first axes do not count samples.
        each, counts = {name: array.shape for name, array in arrays.items()}, {1}
    by_name = {spec.name: spec for spec in specs or ()}

    def read(name: str, array: StoredArray, index: int) -> Array:
        size, spec = math.prod(each[name]), by_name.get(name)
        values = array.read(index * size, size).reshape(each[name])
        return spec.decode(values) if spec and values.dtype == np.dtype(spec.storage) else values

    for index in range(counts.pop()):
        yield {name: read(name, array, index) for name, array in arrays.items()}
