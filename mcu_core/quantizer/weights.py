"""Symmetric integer weights, with scales that keep every accumulator within int32."""

from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array

# Half of int32, so that a kernel may fold the input's zero point into the bias.
ACCUMULATOR_LIMIT = 2**30
# The lowest and highest weight, by its number of bits.
WEIGHT_LIMITS = {8: (-127, 127), 4: (-8, 7)}
_SMALLEST_SCALE = 1e-18


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """`weights` is [outputs, ...]. The bias is in steps of the input's scale times `scales`."""

    weights: Array
    bias: Array
    scales: Array


def weight_scales(rows: Array, bias: Array, input_scale: float, input_reach: int) -> Array:
    """One for each row. `input_reach` bounds the distance of an input from its zero point."""
    magnitudes = np.abs(rows.reshape(len(rows), -1))
    peaks, sums = magnitudes.max(1).astype(np.float64), magnitudes.sum(1, dtype=np.float64)
    worst_sum = sums * input_reach + np.abs(bias.astype(np.float64)) / input_scale
    # Rounding can raise a weight by half a step.
    slack = min(magnitudes.shape[1] * input_reach / 2, ACCUMULATOR_LIMIT / 2)
    scales = np.maximum(peaks / 127, worst_sum / (ACCUMULATOR_LIMIT - slack))
    # A row without weights takes an ordinary scale, so that its multiplier is ordinary too.
    usual = peaks.max() / 127 or 1 / 127
    scales = np.where(peaks > 0, scales, np.maximum(scales, usual / 256))
    return np.asarray(np.maximum(scales, _SMALLEST_SCALE), np.float32)


def nearest_steps(rows: Array, scales: Array, bits: int = 8) -> Array:
    steps = rows / scales.reshape((-1,) + (1,) * (rows.ndim - 1))
    return np.asarray(np.clip(np.rint(steps, out=steps), *WEIGHT_LIMITS[bits], out=steps), np.int8)


def quantize_weights(
    rows: Array, bias: Array, input_scale: float, scales: Array
) -> QuantizedWeights:
    offsets = np.rint(bias / (scales.astype(np.float64) * input_scale))
    return QuantizedWeights(nearest_steps(rows, scales), offsets.astype(np.int32), scales)


def transposed_rows(weights: Array, groups: int) -> Array:
    """A transposed convolution's [I, O / groups, H, W] as [O, I / groups, H, W], and back."""
    grouped = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])
