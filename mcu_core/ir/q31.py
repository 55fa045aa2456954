"""The fixed-point functions behind TFLite's softmax, logistic, tanh and normalizations.

Values are int32, held in int64 arrays. "Q5.26" has 5 bits before the point and 26 after it.
"""

import math

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fixed_point import saturate, shift_half_away, shift_half_up

ONE = 2**31 - 1


def _q31(value: float) -> int:
    return round(value * 2**31)


def multiply(left: Array, right: Array | int) -> Array:
    """The Q31 product of gemmlowp, whose halves go towards plus infinity."""
    return shift_half_up(left * right, 31)


def bit_length(values: Array) -> Array:
    return np.asarray(np.frexp(values.astype(np.float64))[1], np.int64)


def exp_of_negative(values: Array, fraction_bits: int = 26) -> Array:
    """To Q31: a Taylor series within a quarter, times a factor for each higher bit."""
    quarter = 1 << (fraction_bits - 2)
    within = (values & (quarter - 1)) - quarter
    x = (within << (31 - fraction_bits)) + 2**28
    square = multiply(x, x)
    higher = shift_half_away(multiply(square, square), 2) + multiply(square, x)
    series = x + shift_half_away(multiply(higher, _q31(1 / 3)) + square, 1)
    result = _q31(math.exp(-1 / 8)) + multiply(series, _q31(math.exp(-1 / 8)))
    for bit in range(33 - fraction_bits):
        scaled = multiply(result, _q31(math.exp(-(2.0 ** (bit - 2)))))
        result = np.where((within - values) & (quarter << bit), scaled, result)
    return np.where(values == 0, ONE, result)


def two_over_one_plus(values: Array) -> Array:
    """2 / (1 + x) from Q31 to Q2.29, by three Newton steps."""
    half = (values + ONE + 1) >> 1
    x = round(48 / 17 * 2**29) + multiply(half, round(-32 / 17 * 2**29))
    for _ in range(3):
        x = x + saturate(multiply(x, 2**29 - multiply(half, x)) << 2, "int32")
    return x


def reciprocal_of_one_plus(values: Array) -> Array:
    """1 / (1 + x) in Q31."""
    return saturate(two_over_one_plus(values) << 1, "int32")


def reciprocal(values: Array) -> tuple[Array, Array]:
    """For positive integers, `r` in Q31 and `bits` such that 1 / x is r / 2**bits."""
    bits = bit_length(values)
    return reciprocal_of_one_plus((values << (32 - bits)) - 2**31), bits - 1


def inverse_root(values: Array) -> tuple[Array, Array]:
    """For integers, `r` in Q31 and `bits` such that 1 / sqrt(x) is r / 2**bits. 0 counts as 1."""
    pairs = (29 - bit_length(values)) >> 1  # of bits, to bring the value within 2**27..2**29
    normal = np.where(pairs < 0, values >> 2, values << (2 * np.maximum(pairs, 0)))
    half = shift_half_away(normal >> 1, 1)
    x = np.full_like(values, 2**28)  # Newton steps in Q3.28
    for _ in range(5):
        cube = saturate(multiply(multiply(x, x), x) << 6, "int32")
        x = saturate((multiply(x, 3 * 2**27) - multiply(half, cube)) << 3, "int32")
    root = multiply(x, _q31(math.sqrt(0.5))) << np.maximum(pairs - 11, 0)
    return np.where(values <= 1, ONE, root), np.where(values <= 1, 0, np.maximum(11 - pairs, 0))


def logarithm(values: Array) -> Array:
    """The natural logarithm of values of at least 1, from Q12.19 to Q5.26.

    It splits off a power of sqrt(2), and takes a rational function of the rest.
    """
    root_half, fourth_root = _q31(math.sqrt(0.5)), 2**0.25
    bits, lower_bits = bit_length(values), bit_length(multiply(values, root_half))
    rest = np.minimum(
        saturate(multiply(values << (31 - bits), root_half) << 1, "int32"),
        saturate(values << (31 - lower_bits), "int32"),
    )
    quarters = np.maximum(4 * (bits - 20) + 1, 4 * (lower_bits - 19) - 1)
    centre = _q31(1 / fourth_root)
    mean, distance = (rest + centre + 1) >> 1, 2 * (rest - centre)
    square = multiply(distance, distance)
    cubic = multiply(multiply(distance, square), _q31(11 / 240 * fourth_root))
    above = multiply(distance, rest) + cubic
    series = _q31(2 / fourth_root - fourth_root) + distance
    series = series + multiply(square, _q31(fourth_root / 20))
    below = multiply(mean, series) + multiply(distance, _q31(fourth_root / 4))
    fraction = multiply(shift_half_away(above, 6), reciprocal_of_one_plus(below))
    return saturate((multiply(quarters << 23, _q31(math.log(2))) + fraction) << 1, "int32")
