"""Error-compensating rounding: the error of each weight is made up for by those not yet rounded.

This is the method of GPTQ (Frantar and others, 2022). It works because a layer's inputs are
correlated, so that one weight can stand in for a little of another.
"""

import numpy as np
import torch

from mcu_core.base.arrays import Array
from mcu_core.quantizer.weights import WEIGHT_LIMITS, nearest_steps

# Weights make up for each other within blocks of this many inputs, which bounds time and memory.
_BLOCK = 640
_DAMPING = 0.01
_WEIGHTS_AT_ONCE = 1 << 20
# The shares of a row's largest weight that are tried as the end of its 4-bit range.
_CLIPPINGS = np.linspace(1, 0.5, 11).tolist()


def four_bit_scales(rows: Array, input_power: Array) -> Array:
    """For [groups, outputs, inputs]: with so few steps, it pays to clip the largest weights."""
    low, high = WEIGHT_LIMITS[4]
    covering = np.maximum(rows.max(2) / high, rows.min(2) / low).clip(1e-18)
    errors = []
    for share in _CLIPPINGS:
        scales = share * covering[..., None]
        parts = np.array_split(np.arange(rows.shape[1]), -(-rows.size // _WEIGHTS_AT_ONCE))
        exact = (rows[:, part] / scales[:, part] for part in parts)
        squares = (np.square(np.clip(np.rint(x), low, high) - x) for x in exact)
        sums = [(x * input_power[:, None]).sum(2) for x in squares]
        errors.append(np.concatenate(sums, 1) * share**2)
    return np.asarray(covering * np.take(_CLIPPINGS, np.argmin(errors, 0)), np.float32).ravel()


def compensated_steps(rows: Array, scales: Array, inputs: Array, bits: int) -> Array:
    """Rounds weights [groups, outputs, inputs] that meet `inputs` [groups, samples, inputs].

    A quarter of the samples is held back. If plain rounding does better on it, that is returned.
    """
    plain = nearest_steps(rows.reshape(-1, rows.shape[2]), scales, bits).reshape(rows.shape)
    held, fitted = np.split(inputs, [inputs.shape[1] // 4], axis=1)
    column = scales.reshape(*rows.shape[:2], 1)
    steps = np.empty_like(plain)
    gain = 0.0
    for start in range(0, rows.shape[2], _BLOCK):
        block = np.s_[..., start : start + _BLOCK]
        exact = rows[block] / column
        steps[block] = _compensated_block(exact, fitted[block], bits)
        for sign, chosen in ((1, plain), (-1, steps)):
            error = (chosen[block] - exact) * (column / column.max())
            gain += sign * float(np.square(held[block] @ error.swapaxes(1, 2)).sum())
    return steps if gain > 0 else plain


def _compensated_block(exact: Array, inputs: Array, bits: int) -> Array:
    count, size = inputs.shape[1:]
    products = (inputs.swapaxes(1, 2) @ inputs).astype(np.float64)
    # The strongest inputs go first, while many others remain to make up for them.
    order = np.argsort(-np.einsum("gii->i", products), kind="stable")
    products = products[:, order][:, :, order]
    power = np.einsum("gii->gi", products)
    # The fewer the samples, the less their correlations are trusted.
    power += power * (0.25 * size / count) + _DAMPING * power.mean(1, keepdims=True) + 1e-12
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(torch.from_numpy(products)))
    lower = torch.linalg.cholesky(inverse).numpy()
    shares = (lower / np.einsum("gii->gi", lower)[:, None]).astype(np.float32)

    wanted = np.ascontiguousarray(exact[..., order].swapaxes(1, 2))
    errors, steps = np.zeros_like(wanted), np.zeros_like(wanted)
    low, high = WEIGHT_LIMITS[bits]
    kept = wanted != 0  # a pruned weight stays zero
    for index in range(size):
        value = wanted[:, index] - (shares[:, index, None, :index] @ errors[:, :index])[:, 0]
        steps[:, index] = np.minimum(np.maximum(np.rint(value), low), high) * kept[:, index]
        errors[:, index] = value - steps[:, index]
    return np.asarray(steps.swapaxes(1, 2)[..., np.argsort(order)], np.int8)
