"""Example inputs for a model that came without any, from its first calibration sample."""

import copy
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.base.memory import is_out_of_memory, too_large_for_memory
from mcu_core.data.dataset import keys_in_order
from mcu_core.data.images import size_of
from mcu_core.data.sounds import describe
from mcu_core.data.sources import Source

_MAX_TRIES = 200


class _NeedsBatchAxis(TorchFunctionMode):
    """Convolutions also take one unbatched sample, which would hide a wrong reading."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_convolution = re.fullmatch(r"conv(_transpose)?\dd", getattr(func, "__name__", ""))
        if is_convolution and len(args) > 1 and args[0].dim() < args[1].dim():
            raise ValueError("a convolution gets no batch axis")
        return func(*args, **(kwargs or {}))


def example_from(source: Source, model: Any, preprocess: str | None) -> tuple[torch.Tensor, ...]:
    """The sample with a batch axis of 1, or else the nearest reading that the model accepts."""
    exported = isinstance(model, torch.export.ExportedProgram)
    trial = model.module() if exported else copy.deepcopy(model).eval()
    parameters = inspect.signature(trial.forward).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty or p.name in source.arrays]
    firsts = first_samples(source, names, preprocess)
    readings = itertools.product(*(list(readings_of(first)) for first in firsts))
    errors = []
    for example in itertools.islice(readings, _MAX_TRIES):
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), _NeedsBatchAxis():
                trial(*(tensor.clone() for tensor in example))
        except Exception as error:  # The user's model may raise anything.
            if is_out_of_memory(error):
                raise too_large_for_memory(x.shape for x in example) from None
            errors.append(
                f"{[tuple(x.shape) for x in example]}: {str(error).partition(chr(10))[0]}"
            )
        else:
            return example
    raise DataError(
        f"The model does not run on the first sample of {source.where}, taken as {errors[0]}. "
        "Check the data, or have the function return (module, example_inputs)."
    )


def first_samples(source: Source, names: list[str], preprocess: str | None) -> list[list[Array]]:
    """For each of these inputs, what its first sample may be."""
    if source.images:
        return _first_images(source, preprocess)
    return _first_sounds(source) if source.sounds else _first_arrays(source, names)


def _first_images(source: Source, preprocess: str | None) -> list[list[Array]]:
    if preprocess == "imagenet":
        return [[np.zeros((3, 224, 224), np.float32)]]
    sizes = {size_of(path) for path in source.images}
    if len(sizes) > 1:
        raise DataError(
            f"The images in {source.where} differ in size, so they do not say what the model "
            "takes. Have the function return (module, example_inputs): they are then resized."
        )
    ((width, height),) = sizes
    return [[np.zeros((channels, height, width), np.float32) for channels in (3, 1)]]


def _first_sounds(source: Source) -> list[list[Array]]:
    shapes = Counter((sound.channels, sound.length) for sound in map(describe, source.sounds))
    (channels, length), count = shapes.most_common(1)[0]
    if 2 * count <= len(source.sounds):
        raise DataError(
            f"The sounds in {source.where} differ in length, so they do not say what the model "
            "takes. Have the function return (module, example_inputs): they are then cut to fit."
        )
    stereo = [np.zeros((channels, length), np.float32)] if channels > 1 else []
    return [[np.zeros(length, np.float32), *stereo]]


def _first_arrays(source: Source, names: list[str]) -> list[list[Array]]:
    keys = keys_in_order(list(source.arrays), names)
    if keys is None:
        raise DataError(
            f"{source.where} has the arrays {', '.join(source.arrays)}. "
            f"Name them after the model's inputs: {', '.join(names)}."
        )
    firsts = []
    for key in keys:
        part = source.arrays[key][0]
        if 0 in part.shape or part.dtype.kind not in "fiub":
            raise DataError(f"{part.where} is empty, or holds no numbers. Give some samples.")
        # A file in a folder is usually one sample, and a lone file a stack of them.
        shapes = [part.shape, part.shape[1:]][:: 1 if len(source.arrays[key]) > 1 else -1]
        if len(shapes[0]) > 1 and shapes[0] == part.shape and part.shape[0] == 1:
            shapes.reverse()
        firsts.append([part.read(0, int(np.prod(shape))).reshape(shape) for shape in shapes])
    return firsts


def readings_of(samples: list[Array]) -> Iterator[torch.Tensor]:
    """Each with a batch axis, and in the other layouts that a model may want."""
    for sample in samples:
        shaped = [sample[None]]
        if sample.ndim > 1 and len(sample) == 1:  # It may have its batch axis already.
            shaped.insert(0, sample)
        if sample.ndim in (1, 2):
            shaped.append(sample[None, None])
        shaped += [np.moveaxis(x, -1, 1) for x in shaped if x.ndim in (3, 4)]
        dtypes = ["float32", "int64"] if sample.dtype.kind != "f" else ["float32"]
        for values, dtype in itertools.product(shaped, dtypes):
            yield torch.from_numpy(np.array(values, dtype, order="C"))
