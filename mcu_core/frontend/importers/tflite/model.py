"""The contents of a .tflite file as plain data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array, Shape

# The one custom operator that is supported.
DETECTION = "TFLite_Detection_PostProcess"
_QUANTIZED_TYPES = ("int8", "uint8", "int16", "int32", "int64")


@dataclass(frozen=True, eq=False)
class FileTensor:
    """`dtype` is NumPy's name, or else the file's in lower case. Compared by identity.

    `scales` and `zero_points` have no entry, one, or one for each index along `axis`.
    """

    name: str
    shape: Shape
    dtype: str
    scales: Array = field(repr=False)
    zero_points: Array = field(repr=False)
    axis: int = 0
    data: Array | None = field(default=None, repr=False)
    bits: int = 8  # 4 for weights that the file packs, and that `data` has as int8
    is_variable: bool = False
    # The axes whose size in `shape` is only a default, such as a dynamic batch.
    free_axes: Shape = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_quantized(self) -> bool:
        return self.dtype in _QUANTIZED_TYPES and self.scales.size > 0 and bool(self.scales.any())

    @property
    def scale(self) -> float:
        if not self.is_quantized or self.scales.size != 1 or not 0 < self.scales[0] < np.inf:
            raise ValueError(f"'{self.name}' needs one positive scale")
        return float(self.scales[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0]) if self.is_quantized and self.zero_points.size else 0

    def dequantized(self, values: Array) -> Array:
        """What these stored values stand for."""
        if not self.is_quantized:
            return values.astype(np.float32) if self.is_float else values
        # Some converters name an axis of the weights for their bias too.
        axis = self.axis if values.ndim > 1 else 0
        scales, zero_points = (
            x.reshape(-1, *[1] * (values.ndim - axis - 1)) if x.size > 1 else x.sum()
            for x in (self.scales.astype(np.float64), self.zero_points)
        )
        return np.asarray((values - zero_points) * scales, np.float32).reshape(values.shape)


@dataclass(frozen=True, eq=False)
class Node:
    """An operator. It has no name in the file, so it takes that of its first output.

    `kind` is as in "CONV_2D", and `options` are named as in the schema, as in "stride_w".
    """

    kind: str
    name: str
    inputs: tuple[FileTensor | None, ...]
    outputs: tuple[FileTensor, ...]
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Subgraph:
    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]
    nodes: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class FileModel:
    """The first subgraph is the model. `aliases` are the signature's names for its tensors."""

    name: str
    subgraphs: tuple[Subgraph, ...]
    aliases: Mapping[str, FileTensor]

    @property
    def has_integer_activations(self) -> bool:
        main = self.subgraphs[0]
        computed = (tensor for node in main.nodes for tensor in node.outputs)
        no_floats = not any(tensor.is_float for tensor in (*main.inputs, *main.outputs))
        return no_floats or any(tensor.is_quantized for tensor in (*main.inputs, *computed))
