"""LSTM and GRU over a whole sequence, with 16-bit gates and state. A cell is one step."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fixed_point import Rescale, saturate, shift_half_up
from mcu_core.ir.ops.base import INT32_MAX, Rescaling, exact_matmul
from mcu_core.ir.ops.elementwise import interpolate
from mcu_core.ir.ops.weighted import largest_sums

_GRID = np.linspace(-8, 8, 257)
# From Q12 to Q15.
SIGMOID_TABLE = saturate(np.rint(32768 / (1 + np.exp(-_GRID))), "int16").astype(np.int16)
TANH_TABLE = np.rint(32767 * np.tanh(_GRID)).astype(np.int16)


def _sigmoid(values: Array) -> Array:
    return interpolate(SIGMOID_TABLE, saturate(values, "int16"))


def _tanh(values: Array) -> Array:
    return interpolate(TANH_TABLE, saturate(values, "int16"))


@dataclass(frozen=True, eq=False)
class Projection:
    """int8 weights [gates * H, I] in torch's gate order, an int32 bias, and a rescale to Q12."""

    weights: Array = field(repr=False)
    bias: Array = field(repr=False)
    rescale: Rescale

    def apply(self, centred: Array) -> Array:
        return self.rescale.apply(exact_matmul(centred, self.weights.T) + self.bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrent(Rescaling):
    """From an int8 sequence [T, N, I] and int16 states [N, H], to [T, N, H] and the last states.

    A state has one scale going in and coming out. `rescale` takes the hidden state to the int8
    sequence. The scales must keep each projection's sum within int32, and its result within 2**30.
    """

    gates: ClassVar[int]
    state_count: ClassVar[int]

    from_input: Projection
    from_hidden: Projection
    to_hidden: Rescale
    reverse: bool = False

    @property
    def macs(self) -> int:
        steps = self.input.shape[0] * self.input.shape[1]
        return steps * (self.from_input.weights.size + self.from_hidden.weights.size)

    def check(self) -> None:
        self.require_tensors(1 + self.state_count, 1 + self.state_count, rank=3)
        (steps, batch, _), size = self.input.shape, self.output.shape[-1]
        self.require_type((self.input, self.output), "int8")
        self.require_output_shape([steps, batch, size])
        states = (*self.inputs[1:], *self.outputs[1:])
        self.require_type(states, "int16")
        self.require(all(x.shape == (batch, size) for x in states), "its states must be [N, H]")
        rows, total = self.gates * size, np.zeros(1)
        for projection, source in zip(
            (self.from_input, self.from_hidden), self.inputs, strict=False
        ):
            self.require_array("weights", projection.weights, "int8", [rows, source.shape[-1]])
            self.require_array("bias", projection.bias, "int32", [rows])
            largest = largest_sums(projection.weights, projection.bias, source)
            self.require_rescale(projection.rescale, largest, rows)
            total = total + largest * projection.rescale.factor
        self.require((total <= INT32_MAX).all(), "its gates can overflow 32 bits")
        self.require_finish(2**15)

    def step(self, from_input: Array, from_hidden: Array, states: list[Array]) -> list[Array]:
        raise NotImplementedError

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        sequence, *states = inputs
        projected = self.from_input.apply(sequence - self.input.zero_point)
        hidden = np.empty(self.output.shape, np.int64)
        for time in range(len(sequence))[:: -1 if self.reverse else 1]:
            states = self.step(projected[time], self.from_hidden.apply(states[0]), states)
            hidden[time] = states[0]
        return self.finish(hidden), *states


@dataclass(frozen=True, eq=False, kw_only=True)
class Lstm(Recurrent):
    """States are hidden and cell. `to_hidden` and `to_cell` start from Q30."""

    gates = 4
    state_count = 2

    to_cell: Rescale
    from_cell: Rescale  # to Q12

    def step(self, from_input: Array, from_hidden: Array, states: list[Array]) -> list[Array]:
        admit, forget, candidate, emit = np.split(from_input + from_hidden, 4, axis=-1)
        kept = shift_half_up(_sigmoid(forget) * states[1], 15)
        cell = saturate(kept + self.to_cell.apply(_sigmoid(admit) * _tanh(candidate)), "int16")
        hidden = self.to_hidden.apply(_sigmoid(emit) * _tanh(self.from_cell.apply(cell)))
        return [saturate(hidden, "int16"), cell]


@dataclass(frozen=True, eq=False, kw_only=True)
class Gru(Recurrent):
    """The one state is hidden. `to_hidden` starts from Q15."""

    gates = 3
    state_count = 1

    def step(self, from_input: Array, from_hidden: Array, states: list[Array]) -> list[Array]:
        reset, update, _ = np.split(from_input + from_hidden, 3, axis=-1)
        size = reset.shape[-1]
        recalled = shift_half_up(_sigmoid(reset) * from_hidden[..., 2 * size :], 15)
        candidate = _tanh(from_input[..., 2 * size :] + recalled)
        fresh = saturate(self.to_hidden.apply(candidate), "int16")
        return [fresh + shift_half_up(_sigmoid(update) * (states[0] - fresh), 15)]
