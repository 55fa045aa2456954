"""What a stream asks for, in terms that no longer depend on the generation."""

from dataclasses import dataclass

from mcu_simulators.npu.arithmetic import Scale
from mcu_simulators.npu.feature_maps import FeatureMap, Shape
from mcu_simulators.npu.memory import Span
from mcu_simulators.npu.tables import Table
from mcu_simulators.npu.weights.encoded import EncodedScales, EncodedWeights
from mcu_simulators.npu.windows import ResizeAxis, Window


@dataclass(frozen=True)
class ChainBuffer:
    """Carries a tensor from one operation to the next without going through memory."""

    index: int


@dataclass(frozen=True)
class Operand:
    """An input. `shape` is after upscaling, with 1 on each broadcast axis."""

    source: FeatureMap | ChainBuffer | int
    shape: Shape
    zero_point: int
    upscale: str = "none"


@dataclass(frozen=True)
class Convolution:
    ifm: Operand
    window: Window
    weights: EncodedWeights | Operand  # an operand makes it a matrix product
    depthwise: bool


@dataclass(frozen=True)
class Pooling:
    ifm: Operand
    window: Window
    mode: str


@dataclass(frozen=True)
class Elementwise:
    mode: str
    operands: tuple[Operand, ...]
    scales: tuple[Scale, ...]  # one for each operand
    bits: int
    rounding: str  # of a right shift


@dataclass(frozen=True)
class Resize:
    ifm: Operand
    axes: tuple[ResizeAxis, ResizeAxis]
    mode: str


Computation = Convolution | Pooling | Elementwise | Resize


@dataclass(frozen=True)
class Accumulators:
    """They start from zero, from a tensor, or from what the operation before left in them."""

    bits: int
    keep: bool = False
    load: Operand | None = None


@dataclass(frozen=True)
class Activation:
    """Without limits, a value that does not fit the output loses its high bits."""

    limits: tuple[int, int] | None
    table: Table | None = None


@dataclass(frozen=True)
class Output:
    """The way from the accumulators to the destination, in the order of these fields."""

    scale: Scale | EncodedScales
    zero_point: int
    activation: Activation
    dtype: str
    reversed_axis: int | None
    axes: tuple[int, ...]
    destination: FeatureMap | ChainBuffer


@dataclass(frozen=True)
class Kernel:
    """One operation of the compute engines. Without an output, its sums stay for the next."""

    shape: Shape
    computation: Computation | None
    accumulators: Accumulators | None  # elementwise operations and resizing bypass them
    output: Output | None


@dataclass(frozen=True)
class TransferEnd:
    """One end of a transfer. With `indexed`, an index takes the place of the row's number."""

    region: int
    address: int
    strides: tuple[int, int]  # between planes, and between the rows of a plane
    indexed: bool = False


@dataclass(frozen=True)
class Indices:
    start: Span  # of the first plane's 32-bit indices
    gap: int  # bytes between planes
    largest: int


@dataclass(frozen=True)
class Transfer:
    """DMA of `shape`: planes, rows and bytes."""

    shape: Shape
    source: TransferEnd
    destination: TransferEnd
    indices: Indices | None = None


@dataclass(frozen=True)
class Branch:
    target: int
    conditional: bool


@dataclass(frozen=True)
class Stop:
    pass


Step = Kernel | Transfer | Branch | Stop
