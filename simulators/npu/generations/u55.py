"""Ethos-U55, and Ethos-U65, which adds a second core and wider addresses."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import ClassVar

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu import isa
from mcu_simulators.npu.arithmetic import UNARY, Scale
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.feature_maps import Shape
from mcu_simulators.npu.generations.base import AccumulatorUse, ElementwiseInput, Npu
from mcu_simulators.npu.isa import PAYLOAD, Field, address, choice, command, number
from mcu_simulators.npu.operations import Activation, Transfer, TransferEnd
from mcu_simulators.npu.registers import Registers
from mcu_simulators.npu.tables import Table
from mcu_simulators.npu.weights.codec import decode_standard
from mcu_simulators.npu.weights.encoded import PADDING, EncodedScales, EncodedWeights, Volume

_ROUNDING = choice("rounding", 14, 2, "double", "down", "natural")
_SCALE = (Field("shift", 0, 6), Field("multiplier", 16, 32))
_TABLES = {f"table{slot}": 16 + slot for slot in range(8)}
_TABLE_SLOT_BYTES = 256
_INTERNAL_KIB = {32: 16, 64: 16, 128: 24, 256: 48, 512: 48}  # of each core
_SCALED_ELEMENTWISE = ("add", "sub", "mul", "abs")
_INPUT_GROUP = 8


class U55(Npu):
    family = "ethos-u55"
    sizes: ClassVar[tuple[int, ...]] = (32, 64, 128, 256)
    address_bits = 32
    definitions = (
        *isa.SHARED,
        command(0x002, "OP_CONV"),
        command(0x005, "OP_POOL", choice("mode", 0, 3, *isa.POOLING_MODES)),
        command(0x006, "OP_ELEMENTWISE", choice("mode", 0, 6, *isa.ELEMENTWISE_MODES)),
        command(
            0x105,
            "IFM_PRECISION",
            *isa.INPUT_PRECISION,
            choice("scaled_operand", 8, 2, "both", "a", "b"),
            _ROUNDING,
        ),
        number(0x10D, "IFM_IB_END", 6),
        command(0x114, "OFM_PRECISION", *isa.OUTPUT_PRECISION, _ROUNDING),
        command(0x124, "ACC_FORMAT", choice("bits", 0, 2, "32", "40", "float16")),
        command(
            0x125,
            "ACTIVATION",
            choice("function", 0, 5, "none", tanh=3, sigmoid=4, **_TABLES),
            choice("clip", 12, 3, "output", uint8=2, int8=3, int16=5),
        ),
        number(0x12D, "AB_START", 6),
        command(0x130, "DMA0_SRC_REGION", *isa.DMA_REGION, isa.DMA_DIMENSIONS),
        command(0x131, "DMA0_DST_REGION", *isa.DMA_REGION, isa.DMA_DIMENSIONS),
        command(
            0x180,
            "IFM2_BROADCAST",
            *(Field(axis, bit, 1) for bit, axis in enumerate("hwc")),
            Field("swap", 6, 1),
            Field("scalar", 7, 1),
        ),
        number(0x181, "IFM2_SCALAR"),
        command(0x185, "IFM2_PRECISION", *isa.INPUT_PRECISION),
        number(0x18D, "IFM2_IB_START", 6),
        command(PAYLOAD | 0x24, "OFM_SCALE", *_SCALE),
        command(PAYLOAD | 0x25, "OPA_SCALE", *_SCALE),
        command(PAYLOAD | 0x26, "OPB_SCALE", Field("multiplier", 16, 16)),
    )

    @property
    def internal_bytes(self) -> int:
        return 1024 * _INTERNAL_KIB[self.macs]

    def cores(self, registers: Registers) -> int:
        return 1

    def storage(self, registers: Registers, tensor: str) -> str:
        return "memory"

    def arrangement(self, registers: Registers) -> tuple[str, str]:
        return "none", "hwc"

    def accumulators(self, registers: Registers) -> AccumulatorUse:
        if registers.choice("ACC_FORMAT", "bits") == "float16":
            raise StreamError("float16 accumulators are not simulated")
        return AccumulatorUse(registers.number("ACC_FORMAT", "bits"))

    def pooling(self, mode: str, padded: bool) -> str:
        # Without padding every window has the same size, and the output scale divides by it.
        return "sum" if mode == "average" and not padded else mode

    def elementwise_inputs(self, registers: Registers, mode: str) -> list[ElementwiseInput]:
        first = ElementwiseInput("IFM", Scale())
        if mode in UNARY:
            return [first]
        flag = partial(registers.number, "IFM2_BROADCAST")
        second = ElementwiseInput(
            "IFM2",
            Scale(),
            "".join(filter(flag, "hwc")),
            registers.element("IFM2_SCALAR", registers.dtype("IFM2")) if flag("scalar") else None,
        )
        inputs = [second, first] if flag("swap") else [first, second]
        if mode not in ("add", "sub"):
            return inputs
        scales = _sum_scales(registers)
        return [each._replace(scale=scale) for each, scale in zip(inputs, scales, strict=True)]

    def rounding(self, registers: Registers) -> str:
        return registers.choice("OFM_PRECISION", "rounding")

    def output_scale(
        self, registers: Registers, operation: str, mode: str, shape: Shape
    ) -> Scale | EncodedScales:
        rounding = self.rounding(registers)
        elementwise = operation == "OP_ELEMENTWISE"
        if mode not in _SCALED_ELEMENTWISE if elementwise else mode in ("max", "average"):
            return Scale()
        if registers.choice("OFM_PRECISION", "scale") == "per_channel":
            spans = tuple(registers.stream("SCALE", core) for core in range(self.cores(registers)))
            return EncodedScales(shape[2], spans, 40, 32, rounding)
        shift_only = elementwise and registers.number("IFM_PRECISION", "bits") == 32
        multiplier = 1 if shift_only else registers.number("OFM_SCALE", "multiplier")
        return Scale(multiplier, registers.number("OFM_SCALE", "shift"), rounding)

    def activation(self, registers: Registers) -> Activation:
        function, clip = (registers.choice("ACTIVATION", field) for field in ("function", "clip"))
        dtype = registers.dtype("OFM")
        clipped = dtype if clip == "output" else clip
        limits = registers.limits(clipped) if np.dtype(clipped).itemsize <= 2 else None
        if function == "none":
            return Activation(limits)
        if function not in _TABLES:
            raise StreamError(f"the built-in activation {function} is not simulated")
        if clipped not in ("int8", "uint8", "int16"):
            raise StreamError(f"a table for {clipped} values is not defined")
        # The eight slots fill the end of internal RAM.
        slots_from_end = max(_TABLES.values()) + 1 - _TABLES[function]
        start = self.internal_bytes - slots_from_end * _TABLE_SLOT_BYTES
        return Activation(limits, Table(start, clipped, dtype))

    def weights(self, registers: Registers, volume: Volume) -> EncodedWeights:
        cores = self.cores(registers)
        spans = tuple(registers.stream("WEIGHT", core) for core in range(cores))
        order = _WeightOrder(cores, group=4 if self.macs == 32 else 8)
        return EncodedWeights(volume, spans, decode_standard, order)

    def transfer(self, registers: Registers) -> Transfer:
        def end(name: str) -> TransferEnd:
            if registers.number(f"DMA0_{name}_REGION", "dimensions") > 1:
                raise StreamError(f"strided DMA on {self.family} is not simulated")
            return TransferEnd(
                registers.dma_region(name), registers.address(f"DMA0_{name}"), (0, 0)
            )

        return Transfer((1, 1, registers.number("DMA0_LEN", "address")), end("SRC"), end("DST"))


class U65(U55):
    family = "ethos-u65"
    sizes = (256, 512)
    address_bits = 40
    definitions = (
        *U55.definitions,
        command(0x123, "PARALLEL_MODE", choice("cores", 0, 1, "1", "2")),
        address(0x33, "DMA0_SKIP0"),
        address(0x34, "DMA0_SKIP1"),
        address(0x92, "SCALE1_BASE"),
        number(PAYLOAD | 0x93, "SCALE1_LENGTH", 20),
    )

    def cores(self, registers: Registers) -> int:
        cores = registers.number("PARALLEL_MODE", "cores")
        if cores * 256 > self.macs:
            raise StreamError(f"it asks for two cores, and {self.name} has one")
        return cores


def _sum_scales(registers: Registers) -> tuple[Scale, Scale]:
    """Either both operands get a 16-bit factor, or one a full scale and the other a fixed one."""
    scaled = registers.choice("IFM_PRECISION", "scaled_operand")
    multiplier = registers.number("OPA_SCALE", "multiplier")
    if scaled == "both":
        return Scale(multiplier & 0xFFFF), Scale(registers.number("OPB_SCALE", "multiplier"))
    headroom = {8: 20, 16: 15}.get(registers.number("IFM_PRECISION", "bits"))
    if headroom is None:
        raise StreamError("a full scale for a 32-bit operand is not defined")
    rounding = registers.choice("IFM_PRECISION", "rounding")
    full = Scale(multiplier, registers.number("OPA_SCALE", "shift"), rounding, headroom)
    fixed = Scale(1 << headroom - 1)
    return (full, fixed) if scaled == "a" else (fixed, full)


@dataclass(frozen=True)
class _WeightOrder:
    """Cores take output channels in turn, and each works on `group` of its own at a time."""

    cores: int
    group: int

    def __call__(self, volume: Volume) -> list[Array]:
        return [
            np.concatenate([np.empty(0, np.int64), *self._blocks(volume, core)])
            for core in range(self.cores)
        ]

    def _blocks(self, volume: Volume, core: int) -> Iterator[Array]:
        cores, group = self.cores, self.group
        part_kernel = volume.traversal == "part_kernel_first"
        wide = volume.ifm_bits == 16
        input_block = 16 if part_kernel or wide else 32
        tap_multiple = 1 if volume.traversal == "depth_first" else 2 if part_kernel and wide else 4
        own = len(range(core, volume.outputs, cores))
        block = len(range(core, volume.block_depth, cores))
        if own and not block:
            raise StreamError("its output block leaves a core no channels")

        for first_output, first_input, rows, columns in product(
            range(0, own, block or 1),
            range(0, volume.inputs, input_block),
            volume.parts(0),
            volume.parts(1),
        ):
            # Axes: outer input group, output group, tap, inner input group, output, input.
            count = min(block, own - first_output)
            outputs = core + cores * (first_output + np.arange(count + -count % group))
            taps = [y * volume.width + x for y in rows for x in columns]
            taps += [PADDING] * (-len(taps) % tap_multiple)
            inputs = first_input + np.arange(input_block)
            if volume.traversal == "depthwise":
                inputs = inputs[:1]
            elif part_kernel:
                groups = -(-(volume.inputs - first_input) // _INPUT_GROUP)
                inputs = inputs.reshape(-1, 1, 1, 1, 1, _INPUT_GROUP)[:groups]
            else:
                inputs = inputs.reshape(-1, 1, _INPUT_GROUP)
            yield volume.positions(
                outputs.reshape(-1, 1, 1, group, 1), np.reshape(taps, (-1, 1, 1, 1)), inputs
            ).reshape(-1)
