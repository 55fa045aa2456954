"""Ethos-U85."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu import isa
from mcu_simulators.npu.arithmetic import UNARY, Scale
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.feature_maps import Shape
from mcu_simulators.npu.generations.base import AccumulatorUse, ElementwiseInput, Npu
from mcu_simulators.npu.isa import PAYLOAD, Field, address, choice, command, number
from mcu_simulators.npu.memory import Span
from mcu_simulators.npu.operations import Activation, Indices, Transfer, TransferEnd
from mcu_simulators.npu.registers import Registers
from mcu_simulators.npu.tables import Table, table_bytes
from mcu_simulators.npu.weights.codec import decode_fast, decode_standard
from mcu_simulators.npu.weights.encoded import PADDING, EncodedScales, EncodedWeights, Volume

_STORAGE = choice("storage", 14, 2, "memory", "three_tiles", "chained", "none")
_BROADCAST = choice("axes", 0, 4, "none", "h", "w", "hw", "c", "hc", "wc", "hwc", "scalar")
_SCALE = (Field("shift", 0, 6), Field("double_round", 6, 5), Field("multiplier", 16, 31))
_INPUT_ROUNDING = choice("rounding", 13, 1, "double", "natural")
_ROUNDINGS = ("double", "natural", "double_asymmetric", "symmetric", "toward_zero", "down")
_INDEXED = Field("indexed", 11, 1)
_RESIZE_STEP = (
    Field("whole", 0, 4),
    Field("block_whole", 4, 11),
    Field("part", 16, 11),
    Field("block_part", 32, 11),
)
_POOLING_MODES = (*isa.POOLING_MODES, "sum", "none", "min", "argmax_x", "argmax_y")
_MORE_ELEMENTWISE = {"lsr": 10, "div": 11, "cmp_eq": 16, "cmp_ne": 17, "cmp_ge": 18, "cmp_gt": 19}
_LOGICAL = {"and": 33, "or": 34, "xor": 35, "not": 36, "and_not": 42}
_TABLES = {
    "uint8_to_uint8": 1,
    "int8_to_int8": 4,
    "int8_to_int16": 5,
    "int8_to_int32": 7,
    "int16_to_int16": 8,
    "int16_to_int32": 9,
}
_MICRO_BLOCK_AREAS = {"1x1": 1, "1x2": 2, "1x4": 4, "2x2": 4, "2x4": 8, "4x4": 16}
_WEIGHT_DECODERS = {128: 1, 256: 1, 512: 2, 1024: 4, 2048: 4}
_INTERLEAVE = 4  # output channels that go to one weight decoder before the next has its turn


class U85(Npu):
    family = "ethos-u85"
    sizes = tuple(_WEIGHT_DECODERS)
    address_bits = 40
    definitions = (
        *isa.SHARED,
        command(0x002, "OP_CONV", Field("weights_from_ifm2", 0, 1)),
        command(0x005, "OP_POOL", choice("mode", 0, 3, *_POOLING_MODES)),
        command(
            0x006,
            "OP_ELEMENTWISE",
            choice("mode", 0, 6, *isa.ELEMENTWISE_MODES, **_MORE_ELEMENTWISE, **_LOGICAL),
        ),
        command(0x007, "OP_RESIZE", choice("mode", 0, 2, "bilinear", "replicate", "nearest")),
        command(0x105, "IFM_PRECISION", *isa.INPUT_PRECISION, _STORAGE),
        command(0x108, "IFM_BROADCAST", _BROADCAST),
        command(
            0x114,
            "OFM_PRECISION",
            *isa.OUTPUT_PRECISION,
            choice("reverse", 9, 2, "none", "h", "w", "c"),
            choice("transpose", 11, 3, "hwc", "whc", "hcw", "wch", chw=6, cwh=7),
            _STORAGE,
        ),
        command(
            0x124,
            "ACC_FORMAT",
            choice("bits", 0, 2, "32", "48"),
            choice("start", 4, 2, "reset", "keep", "ifm2"),
            Field("no_output", 6, 1),
            choice("micro_block", 8, 3, *_MICRO_BLOCK_AREAS),
        ),
        command(
            0x125,
            "ACTIVATION",
            choice("function", 0, 5, "none", tanh=10, sigmoid=11, **_TABLES),
            Field("table", 5, 3),
            Field("no_clip", 12, 1),
        ),
        number(0x12A, "RESIZE_X_SCALE_N_M1", 11),
        number(0x12B, "RESIZE_Y_SCALE_N_M1", 11),
        number(0x12C, "RESIZE_X_OFFSET", 12),
        number(0x12D, "RESIZE_Y_OFFSET", 12),
        command(0x12E, "WEIGHT_FORMAT", Field("fast", 0, 1), Field("sparse", 4, 1)),
        command(0x130, "DMA0_SRC_REGION", *isa.DMA_REGION, isa.DMA_DIMENSIONS, _INDEXED),
        command(0x131, "DMA0_DST_REGION", *isa.DMA_REGION, _INDEXED),
        number(0x134, "DMA0_IDX_REGION", 3),
        command(0x180, "IFM2_BROADCAST", _BROADCAST),
        command(0x185, "IFM2_PRECISION", *isa.INPUT_PRECISION, _STORAGE),
        command(PAYLOAD | 0x24, "OFM_SCALE", *_SCALE, choice("rounding", 13, 3, *_ROUNDINGS)),
        command(PAYLOAD | 0x25, "IFM_SCALE", *_SCALE, _INPUT_ROUNDING),
        command(PAYLOAD | 0x26, "IFM2_SCALE", *_SCALE, _INPUT_ROUNDING),
        number(PAYLOAD | 0x27, "SCALAR", 32),
        address(0x33, "DMA0_SRC_STRIDE0"),
        address(0x34, "DMA0_SRC_STRIDE1"),
        address(0x35, "DMA0_DST_STRIDE0"),
        address(0x36, "DMA0_DST_STRIDE1"),
        address(0x37, "DMA0_IDX"),
        number(PAYLOAD | 0x38, "DMA0_IDX_MAX", 31),
        address(0x39, "DMA0_IDX_SKIP1"),
        address(0x92, "WEIGHT2_BASE"),
        number(PAYLOAD | 0x93, "WEIGHT2_LENGTH", 32),
        address(0x94, "WEIGHT3_BASE"),
        number(PAYLOAD | 0x95, "WEIGHT3_LENGTH", 32),
        command(PAYLOAD | 0x96, "RESIZE_X_STEP", *_RESIZE_STEP),
        command(PAYLOAD | 0x97, "RESIZE_Y_STEP", *_RESIZE_STEP),
        command(PAYLOAD | 0x100, "OP_BRANCH", Field("conditional", 0, 1), Field("target", 16, 32)),
    )

    @property
    def internal_bytes(self) -> int:
        return 2048

    def storage(self, registers: Registers, tensor: str) -> str:
        storage = registers.choice(f"{tensor}_PRECISION", "storage")
        if storage == "three_tiles":
            raise StreamError(f"storage of {tensor} in three tiles is not simulated")
        return storage

    def arrangement(self, registers: Registers) -> tuple[str, str]:
        return (
            registers.choice("OFM_PRECISION", "reverse"),
            registers.choice("OFM_PRECISION", "transpose"),
        )

    def accumulators(self, registers: Registers) -> AccumulatorUse:
        return AccumulatorUse(
            registers.number("ACC_FORMAT", "bits"),
            registers.choice("ACC_FORMAT", "start"),
            not registers.number("ACC_FORMAT", "no_output"),
        )

    def pooling(self, mode: str, padded: bool) -> str:
        return mode

    def elementwise_inputs(self, registers: Registers, mode: str) -> list[ElementwiseInput]:
        inputs = []
        for tensor in ("IFM",) if mode in UNARY else ("IFM", "IFM2"):
            scale = Scale() if mode in ("mul", "div") else _scale(registers, tensor)
            axes = registers.choice(f"{tensor}_BROADCAST", "axes")
            if axes == "scalar":
                scalar = registers.element("SCALAR", registers.dtype(tensor), 32)
                inputs.append(ElementwiseInput(tensor, scale, scalar=scalar))
            else:
                inputs.append(ElementwiseInput(tensor, scale, "" if axes == "none" else axes))
        return inputs

    def rounding(self, registers: Registers) -> str:
        return registers.choice("OFM_SCALE", "rounding")

    def output_scale(
        self, registers: Registers, operation: str, mode: str, shape: Shape
    ) -> Scale | EncodedScales:
        if mode in ("div", "shl", "shr", "lsr"):
            return Scale()
        scale = _scale(registers, "OFM")
        if registers.choice("OFM_PRECISION", "scale") == "global":
            shift_only = mode == "mul" and registers.number("IFM_PRECISION", "bits") == 32
            return replace(scale, multiplier=1) if shift_only else scale
        bias_bits = registers.number("ACC_FORMAT", "bits")
        spans = (registers.stream("SCALE", 0),)
        return EncodedScales(
            shape[2], spans, bias_bits, 63 - bias_bits, scale.rounding, scale.double_round
        )

    def activation(self, registers: Registers) -> Activation:
        function = registers.choice("ACTIVATION", "function")
        unclipped = registers.number("ACTIVATION", "no_clip")
        if function == "none":
            return Activation(None if unclipped else registers.limits(registers.dtype("OFM")))
        if function not in _TABLES:
            raise StreamError(f"the built-in activation {function} is not simulated")
        source, result = function.split("_to_")
        start = registers.number("ACTIVATION", "table") * table_bytes(source, result)
        limits = None if unclipped else registers.limits(source)
        return Activation(limits, Table(start, source, result))

    def weights(self, registers: Registers, volume: Volume) -> EncodedWeights:
        area = _MICRO_BLOCK_AREAS[registers.choice("ACC_FORMAT", "micro_block")]
        order = _WeightOrder(
            macs=self.macs,
            group=self.macs // 8 // area,
            fast=bool(registers.number("WEIGHT_FORMAT", "fast")),
            sparse=bool(registers.number("WEIGHT_FORMAT", "sparse")),
        )
        if order.group < _INTERLEAVE * order.decoders:
            raise StreamError(f"{self.name} has no micro-block of {area} positions")
        if volume.traversal == "depthwise" and (order.fast or order.sparse):
            raise StreamError("depthwise weights cannot be fast or sparse")
        streams = 1 if order.fast else order.decoders
        spans = tuple(registers.stream("WEIGHT", index) for index in range(streams))
        return EncodedWeights(volume, spans, decode_fast if order.fast else decode_standard, order)

    def transfer(self, registers: Registers) -> Transfer:
        dimensions = registers.number("DMA0_SRC_REGION", "dimensions")
        shape = (
            registers.number("DMA0_SIZE1") if dimensions > 2 else 1,
            registers.number("DMA0_SIZE0") if dimensions > 1 else 1,
            registers.number("DMA0_LEN", "address"),
        )

        def end(name: str) -> TransferEnd:
            indexed = bool(registers.number(f"DMA0_{name}_REGION", "indexed"))
            strides = (
                registers.address(f"DMA0_{name}_STRIDE1") if dimensions > 2 else 0,
                registers.address(f"DMA0_{name}_STRIDE0") if dimensions > 1 or indexed else 0,
            )
            start = registers.address(f"DMA0_{name}")
            return TransferEnd(registers.dma_region(name), start, strides, indexed)

        source, destination = end("SRC"), end("DST")
        if not source.indexed and not destination.indexed:
            return Transfer(shape, source, destination)
        indices = Indices(
            Span(registers.number("DMA0_IDX_REGION"), registers.address("DMA0_IDX"), 4 * shape[1]),
            gap=registers.address("DMA0_IDX_SKIP1") if dimensions > 2 else 0,
            largest=registers.number("DMA0_IDX_MAX"),
        )
        return Transfer(shape, source, destination, indices)


def _scale(registers: Registers, tensor: str) -> Scale:
    name = f"{tensor}_SCALE"
    return Scale(
        registers.number(name, "multiplier"),
        registers.number(name, "shift"),
        registers.choice(name, "rounding"),
        registers.number(name, "double_round"),
    )


@dataclass(frozen=True)
class _WeightOrder:
    macs: int
    group: int  # output channels that are worked on together
    fast: bool
    sparse: bool

    @property
    def decoders(self) -> int:
        return _WEIGHT_DECODERS[self.macs]

    def __call__(self, volume: Volume) -> list[Array]:
        """The fast format has one stream, in which the decoders' shares alternate."""
        passes = np.concatenate(list(self._passes(volume)), axis=1)
        if self.fast:
            return [passes.swapaxes(0, 1).reshape(-1)]
        return list(passes.reshape(self.decoders, -1))

    def _passes(self, volume: Volume) -> Iterator[Array]:
        """Arrays with the axes decoder, pass and weight. A pass is one round of taps."""
        block, step, lanes = self._input_grouping(volume)
        input_blocks = range(0, volume.inputs, block)
        turns = self.group // (_INTERLEAVE * self.decoders)
        for index, first_output in enumerate(range(0, volume.outputs, volume.block_depth)):
            count = min(volume.block_depth, volume.outputs - first_output)
            outputs = first_output + np.arange(count + -count % self.group)
            # Axes: decoder, input step, output group, tap, input group, turn, output, input.
            outputs = outputs.reshape(1, -1, 1, 1, turns, self.decoders, _INTERLEAVE, 1)
            outputs = np.moveaxis(outputs, 5, 0)
            for first_input, columns, rows in product(
                input_blocks[:: -1 if index % 2 else 1], volume.parts(1), volume.parts(0)
            ):
                depth = min(block, volume.inputs - first_input)
                inputs = first_input + np.arange(depth + -depth % step)
                rounds = self._taps(volume, rows, columns)
                positions = volume.positions(
                    outputs,
                    rounds.reshape(-1, 1, 1, 1, 1),
                    inputs.reshape(-1, 1, 1, step // lanes, 1, 1, lanes),
                )
                per_round = rounds.shape[1] * step * self.group // self.decoders
                yield positions.reshape(self.decoders, -1, per_round)

    def _input_grouping(self, volume: Volume) -> tuple[int, int, int]:
        """Input channels in a block, in one visit to the taps, and for one output at a time."""
        if volume.traversal == "depthwise":
            return 1, 1, 1
        lanes = 16 if self.sparse else 8
        if volume.traversal == "part_kernel_first":
            return 16, 8 if volume.ifm_bits == 16 and not self.sparse else 16, lanes
        if self.sparse:
            block = 128 if volume.ifm_bits == 8 else 64
        else:
            block = 32 if self.macs <= 256 and self.group == 16 else 64
        return block, block, lanes

    def _taps(self, volume: Volume, rows: range, columns: range) -> Array:
        """A sub-kernel's taps, one round a row. They snake through each phase of the stride."""
        depth_first = volume.traversal == "depth_first"
        stride_y, stride_x = (1, 1) if depth_first else volume.stride
        taps = [
            y * volume.width + x
            for phase_y, phase_x in product(range(stride_y), range(stride_x))
            for line, y in enumerate(rows[phase_y::stride_y])
            for x in columns[phase_x::stride_x][:: -1 if line % 2 else 1]
        ]
        wide, depthwise = volume.ifm_bits == 16, volume.traversal == "depthwise"
        length = 1 if depth_first else 10 if depthwise or wide or self.sparse else 5
        rounds = np.reshape(taps + [PADDING] * (-len(taps) % length), (-1, length))
        if depthwise and (wide or self.macs > 256):
            idle = np.full((len(rounds), 2 if self.macs <= 512 else 6), PADDING)
            return np.hstack([rounds, idle])
        return rounds
