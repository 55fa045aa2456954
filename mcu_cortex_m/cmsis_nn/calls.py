"""Calls of CMSIS-NN as plain data. Dims are NHWC, and pairs are (height, width)."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, TypeAlias

from mcu_core.base.arrays import Array, Shape
from mcu_core.ir import Rescale
from mcu_core.model.targets import Target


class InstructionSet(StrEnum):
    """CMSIS-NN's three sets of kernels, which differ in arguments and scratch memory."""

    MVE = "MVE"
    DSP = "DSP"
    SCALAR = "SCALAR"

    @classmethod
    def of(cls, target: Target) -> "InstructionSet":
        return next((member for member in cls if member.lower() in target.features), cls.SCALAR)


@dataclass(frozen=True)
class Geometry:
    """`padding` is at the top and left. The output's size decides the other two edges."""

    input: Shape
    filter: Shape
    output: Shape
    stride: Shape = (1, 1)
    padding: Shape = (0, 0)
    dilation: Shape = (1, 1)

    @property
    def output_padding(self) -> Shape:
        """As a transposed convolution: the rows and columns beyond even padding."""
        return tuple(
            self.output[axis]
            - (self.input[axis] - 1) * self.stride[axis - 1]
            + 2 * self.padding[axis - 1]
            - self.filter[axis]
            for axis in (1, 2)
        )


@dataclass(frozen=True)
class Requantization:
    """How a kernel turns its int32 sums into int8."""

    rescale: Rescale
    offset: int
    clamp: tuple[int, int]

    @property
    def multiplier(self) -> int:
        return int(self.rescale.multiplier[0])

    @property
    def shift(self) -> int:
        return int(self.rescale.shift[0])


@dataclass(frozen=True, eq=False)
class Convolution:
    """The rescale is per channel. A transposed one has a second scratch, for reversed weights."""

    kind: Literal["regular", "depthwise", "transposed"]
    geometry: Geometry
    input_offset: int
    weights: Array = field(repr=False)
    bias: Array = field(repr=False)
    result: Requantization
    scratch_bytes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class FullyConnected:
    """Helium's kernel reads `kernel_sums`, and neither the bias nor the input offset."""

    rows: int
    input_offset: int
    weights: Array = field(repr=False)
    bias: Array = field(repr=False)
    kernel_sums: Array | None = field(repr=False)
    result: Requantization


@dataclass(frozen=True)
class BatchMatmul:
    """[B, M, K] and [B, N, K] to [B, M, N]."""

    left: Shape
    right: Shape
    output: Shape
    input_offsets: tuple[int, int]
    result: Requantization
    scratch_bytes: int


@dataclass(frozen=True)
class Pool:
    kind: Literal["average", "max"]
    geometry: Geometry
    clamp: tuple[int, int]
    scratch_bytes: int = 0


@dataclass(frozen=True)
class BroadcastRows:
    """Two inputs as rows of one length. An input with a single row meets every row of the other."""

    counts: tuple[int, int]
    length: int


@dataclass(frozen=True)
class Add:
    rows: BroadcastRows
    input_offsets: tuple[int, int]
    input_rescales: tuple[Rescale, Rescale]
    left_shift: int
    result: Requantization


@dataclass(frozen=True)
class Mul:
    rows: BroadcastRows
    input_offsets: tuple[int, int]
    result: Requantization


@dataclass(frozen=True)
class Extreme:
    kind: Literal["minimum", "maximum"]
    rows: BroadcastRows


@dataclass(frozen=True)
class Softmax:
    rows: int
    length: int
    multiplier: int
    shift: int
    diff_min: int


@dataclass(frozen=True)
class Pad:
    """On three axes."""

    input: Shape
    before: Shape
    after: Shape
    value: int


@dataclass(frozen=True)
class Transpose:
    """On two to four axes."""

    input: Shape
    permutation: Shape

    @property
    def output(self) -> Shape:
        return tuple(self.input[axis] for axis in self.permutation)


Call: TypeAlias = (
    Convolution
    | FullyConnected
    | BatchMatmul
    | Pool
    | Add
    | Mul
    | Extreme
    | Softmax
    | Pad
    | Transpose
)
