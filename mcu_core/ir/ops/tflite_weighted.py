"""Layers of TFLite Micro whose 32-bit sums may wrap, as they do there."""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fixed_point import Rescale, saturate
from mcu_core.ir.ops.base import ACTIVATIONS, Rescaling, exact_matmul
from mcu_core.ir.ops.tflite_elementwise import table_logistic, table_tanh
from mcu_core.ir.ops.weighted import Conv2d, TransposeConv2d, largest_sums, require_grouped
from mcu_core.ir.ops.wide import require_wide_rescale, wide_rescale
from mcu_core.ir.ops.window import Window, require_valid_steps, require_window


@dataclass(frozen=True, eq=False, kw_only=True)
class WrappingConv2d(Rescaling):
    """`Conv2d` or `TransposeConv2d` on int8 or int16, with no promise that its sums fit.

    It stands for a layer with int16 activations and an int32 bias, and for an int8 layer whose
    sums could overflow on some input.
    """

    weights: Array = field(repr=False)
    bias: Array = field(repr=False)
    window: Window
    groups: int = 1
    transposed: bool = False

    @property
    def _twin(self) -> Any:
        return TransposeConv2d if self.transposed else Conv2d

    @property
    def macs(self) -> int:
        return cast(int, self._twin.macs.fget(self))

    def check(self) -> None:
        require_valid_steps(self, self.window)
        if not self.transposed:
            require_window(self, self.window, len(self.weights))
        self.require(self.input.shape[0] == self.output.shape[0], "it must keep the batch")
        require_grouped(self, self.weights, self.window, self.groups)
        self.require_type((self.input, self.output), *ACTIVATIONS)
        centred = self.input.dtype == "int8" or self.input.zero_point == 0
        self.require(centred, "an int16 input must have zero point 0")
        self.require_array("bias", self.bias, "int32", [len(self.weights)])
        self.require_finish(0)

    def compute(self, *inputs: Array) -> Array:
        return np.asarray(self._twin.compute(self, *inputs))


@dataclass(frozen=True, eq=False, kw_only=True)
class Svdf(Rescaling):
    """One step of an SVDF layer, from [N, I] and a state [N, F, M] to [N, F / rank] and the state.

    Each of F filters projects the input to one value, and remembers its last M values, oldest
    first. An output sums the weighted memories of `rank` filters, and the bias.
    """

    feature_weights: Array = field(repr=False)  # int8 [F, I]
    time_weights: Array = field(repr=False)  # [F, M], in the state's type
    bias: Array = field(repr=False)
    to_state: Rescale

    @property
    def macs(self) -> int:
        return self.input.shape[0] * (self.feature_weights.size + self.time_weights.size)

    def check(self) -> None:
        self.require_tensors(2, 2, rank=2)
        (batch, depth), state, units = self.input.shape, self.inputs[1], self.output.shape[1]
        self.require_type((self.input, self.output), "int8")
        self.require_type([state], *ACTIVATIONS)
        self.require_type(self.outputs[1:], state.dtype)
        fits = len(state.shape) == 3 and state.shape == self.outputs[1].shape
        self.require(fits and state.shape[0] == batch, "its states must be [N, F, M]")
        self.require(state.shape[1] % units == 0, "its outputs must divide its filters")
        self.require_output_shape([batch, units])
        self.require_array("weights", self.feature_weights, "int8", [state.shape[1], depth])
        self.require_array("time weights", self.time_weights, state.dtype, state.shape[1:])
        self.require_array("bias", self.bias, "int32", [units])
        for rescale in (self.to_state, self.rescale):
            self.require_rescale(rescale, 0)
        self.require_clamp(self.clamp)

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        state = self.inputs[1]
        features = exact_matmul(inputs[0] - self.input.zero_point, self.feature_weights.T)
        # TFLite Micro saturates first, and so adding the zero point may wrap.
        newest = saturate(self.to_state.apply(features), state.dtype) + state.zero_point
        memory = np.concatenate([inputs[1][..., 1:], newest.astype(state.dtype)[..., None]], -1)
        weighted = (memory - state.zero_point) * self.time_weights
        return self.finish(weighted.reshape(*self.output.shape, -1).sum(-1) + self.bias), memory


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceLstm(Rescaling):
    """TFLite Micro's LSTM: from [T, N, I], a hidden state and a cell to [T, N, H] and both states.

    The sequences and the hidden state are all int8, or all int16. The cell is int16. Gates are in
    the order input, forget, candidate, output. `from_input` and `from_hidden` have an entry for
    each, and rescale its sums to Q12: by `wide_rescale` for int16. `rescale` takes Q30 to the
    hidden state, whose bytes are also the output's.
    """

    input_weights: Array = field(repr=False)  # int8 [4, H, I]
    hidden_weights: Array = field(repr=False)  # int8 [4, H, H]
    bias: Array = field(repr=False)  # int64 [4, H]
    from_input: Rescale
    from_hidden: Rescale
    keep_cell: Rescale  # the forget gate times the cell, to the cell
    to_cell: Rescale  # from Q30
    cell_shift: int  # the cell is in steps of 2**(cell_shift - 12)
    cell_clamp: tuple[int, int] = (-32768, 32767)

    @property
    def macs(self) -> int:
        steps = self.input.shape[0] * self.input.shape[1]
        return steps * (self.input_weights.size + self.hidden_weights.size)

    def check(self) -> None:
        self.require_tensors(3, 3, rank=3)
        (steps, batch, depth), size = self.input.shape, self.output.shape[2]
        self.require_output_shape([steps, batch, size])
        self.require_type([self.input], *ACTIVATIONS)
        self.require_type((self.inputs[1], *self.outputs[:2]), self.input.dtype)
        self.require_type((self.inputs[2], self.outputs[2]), "int16")
        states = (*self.inputs[1:], *self.outputs[1:])
        self.require(all(x.shape == (batch, size) for x in states), "its states must be [N, H]")
        self.require_array("weights", self.input_weights, "int8", [4, size, depth])
        self.require_array("hidden weights", self.hidden_weights, "int8", [4, size, size])
        self.require_array("bias", self.bias, "int64", [4, size])
        self.require(-15 <= self.cell_shift <= 14, "its cell's scale must be within 2**-27..4")
        low, high = self.cell_clamp
        self.require(-32768 <= low <= high <= 32767, "its cell's clamp must fit int16")
        projections = (
            (self.from_input, self.input_weights, self.bias, self.input),
            (self.from_hidden, self.hidden_weights, 0 * self.bias, self.inputs[1]),
        )
        for rescale, weights, bias, source in projections:
            self.require(rescale.shift.shape == (4,), "it needs a rescale for each gate")
            self.require_rescale(rescale, 0, 4)
            if source.dtype == "int16":
                self.require(source.zero_point == 0, "its int16 tensors must have zero point 0")
                sums = largest_sums(weights.reshape(4 * size, -1), bias.ravel() * 1.0, source)
                require_wide_rescale(self, rescale, sums.reshape(4, size).max(1), 4)
        for rescale in (self.keep_cell, self.to_cell, self.rescale):
            self.require_rescale(rescale, 0)
        self.require_clamp(self.clamp)

    def _project(self, values: Array, weights: Array, bias: Array, rescale: Rescale) -> Array:
        """[N, I] to [N, H, 4], in Q12."""
        sums = (exact_matmul(values, weights.transpose(0, 2, 1)) + bias[:, None]).transpose(1, 2, 0)
        scaled = wide_rescale(sums, rescale) if self.input.dtype == "int16" else rescale.apply(sums)
        return saturate(scaled, "int16")

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        sequence, hidden, cell = inputs
        zero_point, outputs = self.inputs[1].zero_point, []
        up, down = max(self.cell_shift, 0), max(-self.cell_shift, 0)
        for x in sequence - self.input.zero_point:
            total = self._project(
                x, self.input_weights, self.bias, self.from_input
            ) + self._project(
                hidden - zero_point, self.hidden_weights, 0 * self.bias, self.from_hidden
            )
            admit, forget, candidate, emit = np.moveaxis(3 * saturate(total, "int16"), -1, 0)
            kept = saturate(self.keep_cell.apply(table_logistic(forget) * cell), "int16")
            added = self.to_cell.apply(table_logistic(admit) * table_tanh(candidate))
            cell = np.clip(kept + saturate(added, "int16"), *self.cell_clamp)
            squashed = table_tanh((cell * (3 << up) + (1 << down >> 1)) >> down)
            scaled = self.rescale.apply(squashed * table_logistic(emit))
            hidden = np.clip(scaled + zero_point, *self.clamp)
            outputs.append(hidden)
        return np.stack(outputs), hidden, cell
