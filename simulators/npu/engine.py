"""Runs kernels: reads their operands, computes, and takes the result to its destination."""

from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu import arithmetic, windows
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.feature_maps import FeatureMap, Shape
from mcu_simulators.npu.memory import CONSTANTS, Memory
from mcu_simulators.npu.operations import (
    Accumulators,
    ChainBuffer,
    Computation,
    Convolution,
    Elementwise,
    Kernel,
    Operand,
    Output,
    Pooling,
)
from mcu_simulators.npu.weights.encoded import EncodedScales, EncodedWeights


class Engine:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._decoded: dict[tuple[object, ...], Any] = {}
        self._chained: dict[ChainBuffer, Array] = {}
        self._kept: Array | None = None
        self.last_output: Array | None = None

    def forget(self) -> None:
        self._chained.clear()
        self._kept = self.last_output = None

    def run(self, kernel: Kernel) -> None:
        if kernel.computation is None:
            values = np.zeros(kernel.shape, np.int64)
        else:
            values = self._compute(kernel.computation)
        if values.shape != kernel.shape:
            values = np.broadcast_to(values, kernel.shape)
        if kernel.accumulators is not None:
            values = self._kept = self._accumulate(values, kernel.accumulators)
        if kernel.output is not None:
            self._store(values, kernel.output)

    def _compute(self, computation: Computation) -> Array:
        if isinstance(computation, Elementwise):
            operands = [
                scale.apply(self._load(operand))
                for operand, scale in zip(computation.operands, computation.scales, strict=True)
            ]
            return arithmetic.elementwise(
                computation.mode, operands, computation.bits, computation.rounding
            )
        ifm = self._load(computation.ifm)
        if isinstance(computation, Convolution):
            if isinstance(computation.weights, Operand):
                weights = self._load(computation.weights)[0].astype(np.float64)
            else:
                weights = self._decode(computation.weights)
            convolve = windows.convolve_depthwise if computation.depthwise else windows.convolve
            return convolve(ifm, computation.window, weights)
        if isinstance(computation, Pooling):
            return windows.pool(ifm, computation.window, computation.mode)
        return windows.resize(ifm, computation.axes, computation.mode)

    def _accumulate(self, values: Array, accumulators: Accumulators) -> Array:
        if accumulators.load is not None:
            values = values + self._load(accumulators.load)
        elif accumulators.keep:
            if self._kept is None or self._kept.shape != values.shape:
                raise StreamError("it continues sums that no operation of its shape began")
            values = values + self._kept
        limit = 1 << accumulators.bits - 1
        if values.min() < -limit or values.max() >= limit:
            raise StreamError(f"a sum overflows the {accumulators.bits}-bit accumulators")
        return values

    def _load(self, operand: Operand) -> Array:
        source = operand.source
        if isinstance(source, FeatureMap):
            values = source.read(self._memory)
        elif isinstance(source, ChainBuffer):
            values = self._unchain(source, operand.shape)
        else:
            values = np.full(operand.shape, source, np.int64)
        values -= operand.zero_point
        if operand.upscale == "none":
            return values
        return windows.upscale(values, operand.upscale)[: operand.shape[0], : operand.shape[1]]

    def _unchain(self, buffer: ChainBuffer, shape: Shape) -> Array:
        if buffer not in self._chained or self._chained[buffer].shape != shape:
            raise StreamError(f"chain buffer {buffer.index} holds no tensor of shape {shape}")
        return self._chained[buffer].astype(np.int64)

    def _store(self, values: Array, output: Output) -> None:
        scale, activation = output.scale, output.activation
        values = (self._decode(scale) if isinstance(scale, EncodedScales) else scale).apply(values)
        values = values + output.zero_point
        if activation.limits is not None:
            np.maximum(values, activation.limits[0], out=values)
            np.minimum(values, activation.limits[1], out=values)
        if activation.table is not None:
            values = activation.table.look_up(self._memory, values)
        values = self.last_output = values.astype(output.dtype)
        if output.reversed_axis is not None:
            values = np.flip(values, output.reversed_axis)
        values = values.transpose(output.axes)
        if isinstance(output.destination, ChainBuffer):
            self._chained[output.destination] = values
        else:
            output.destination.write(self._memory, values)

    def _decode(self, encoded: EncodedWeights | EncodedScales) -> Any:
        """Decodes once. Outside the constants, the same place may come to hold other bytes."""
        changeable = [span for span in encoded.spans if span.region != CONSTANTS]
        key = (encoded, *map(self._memory.read, changeable))
        if (decoded := self._decoded.get(key)) is None:
            streams = [self._memory.read(span) for span in encoded.spans]
            decoded = self._decoded[key] = encoded.decode(streams)
        return decoded
