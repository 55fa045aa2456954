"""Functions of one value, and changes of type. On int8, most become a table of their results."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.frontend.importers.tflite.call import Call, FloatOperatorError, Rules, require
from mcu_core.frontend.importers.tflite.integer.builder import IN_FLOAT, IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.integer.operands import (
    activation,
    all_values,
    lookup,
    power_of_two,
    stored_limits,
)
from mcu_core.frontend.importers.tflite.windows import RELU_LIMITS
from mcu_core.ir import q31
from mcu_core.ir.fixed_point import saturate, shift_half_away, shift_half_up
from mcu_core.ir.grids import Grid, fill_undefined
from mcu_core.ir.ops.tflite_elementwise import WideSigmoid
from mcu_core.ir.ops.wide import reduced_multiplier
from mcu_core.ir.ops.wide_softmax import round_half_away
from mcu_core.model.memory_format import dequantize, quantize

rules = Rules()


def _single(values: Array) -> Array:
    return values.astype(np.float32)


# From float64 arrays that hold float32 values. The result is rounded to float32.
FLOAT_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "ABS": np.abs,
    "CEIL": np.ceil,
    "COS": np.cos,
    "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
    "EXP": np.exp,
    "FLOOR": np.floor,
    "LOG": np.log,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "NEG": np.negative,
    "ROUND": np.rint,
    "RSQRT": lambda x: 1 / _single(np.sqrt(x)),
    "SIN": np.sin,
    "SQRT": np.sqrt,
    "SQUARE": np.square,
    "TANH": np.tanh,
}


def _curve(b: IntegerBuilder, x: ir.Tensor) -> Array:
    """The float value for each of the integers that hold a float tensor."""
    if x.nbytes != x.size:
        raise FloatOperatorError(IN_FLOAT)
    return b.curves.get(x, dequantize(all_values(x), x.scale, 0))


def float_function(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """A float function between a DEQUANTIZE and a QUANTIZE, which will all be one table."""
    x = call.values[0]
    if not isinstance(x, ir.Tensor):
        raise FloatOperatorError(IN_FLOAT)
    curve = _single(FLOAT_FUNCTIONS[call.kind](_curve(b, x).astype(np.float64)))
    y = b.emit(ir.Reshape, [x], x.shape, grid_of(x))
    b.curves[y] = curve
    return y


def quantized(b: IntegerBuilder, x: ir.Tensor, grid: Grid) -> ir.Tensor:
    """Quantizes the float tensor that `x` holds."""
    if x not in b.curves and grid_of(x) == grid:
        return x
    values = fill_undefined(_curve(b, x))
    table = quantize(values, grid.scale, grid.zero_point, grid.dtype, halves_away=True)
    return b.emit(ir.Lookup, [x], x.shape, grid, table=table)


def _rescaled(
    b: IntegerBuilder, x: ir.Tensor, grid: Grid, factor: float, clamp: tuple[int, int]
) -> ir.Tensor:
    rescale = ir.Rescale.of(factor)
    if x.nbytes == x.size and rescale.shift[0] > 23:  # the left shift may wrap
        return lookup(b, x, grid, lambda v: np.clip(rescale.apply(v) + grid.zero_point, *clamp))
    return b.emit(ir.Requantize, [x], x.shape, grid, rescale=rescale, clamp=clamp)


@rules.on("QUANTIZE")
def _quantize(b: IntegerBuilder, call: Call) -> ir.Tensor | Array:
    grid = replace(grid_of(call.output), scale=call.output.scale)
    if not call.tensor(0).is_float:
        x, factor = b.operand(call, 0), call.tensor(0).scale / grid.scale
        return x if grid_of(x) == grid else _rescaled(b, x, grid, factor, grid.limits)
    if call.is_constant(0):
        return quantize(call.constant(0), grid.scale, grid.zero_point, grid.dtype, halves_away=True)
    return quantized(b, call.values[0], grid)


@rules.on("DEQUANTIZE")
def _dequantize(b: IntegerBuilder, call: Call) -> ir.Tensor:
    require(
        call.tensor(0).is_quantized and call.output.is_float, "it must give float from integers"
    )
    return b.operand(call, 0)


@rules.on(*RELU_LIMITS)
def _relu(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x = activation(b, call, 0)
    # TFLite Micro's RELU6 clamps the stored values, and ignores the output's quantization.
    grid = grid_of(x if call.kind == "RELU6" else call.output)
    return _rescaled(b, x, grid, x.scale / grid.scale, stored_limits(grid, RELU_LIMITS[call.kind]))


def _two_slopes(
    b: IntegerBuilder, x: ir.Tensor, grid: Grid, slopes: tuple[float, float], exact: Array
) -> ir.Tensor:
    """`exact` is the result for every input, less the zero point. It checks the `Prelu`."""
    stored = np.clip(exact + grid.zero_point, *grid.limits)
    if x.dtype == "int8":
        return lookup(b, x, grid, lambda _: stored)
    negative, positive = map(ir.Rescale.of, slopes)
    y = b.emit(ir.Prelu, [x], x.shape, grid, rescale=positive, negative=negative, clamp=grid.limits)
    require(np.array_equal(b.ops[-1].compute(all_values(x)), stored), "its slope is negative")
    return y


@rules.on("LEAKY_RELU")
def _leaky_relu(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, after = activation(b, call, 0), call.output.scale
    slope, identity = x.scale * call["alpha"] / after, x.scale / after
    values = all_values(x)
    below = ir.Rescale.of(abs(slope)).apply(values) * (-1 if slope < 0 else 1)
    exact = np.where(values < 0, below, ir.Rescale.of(identity).apply(values))
    return _two_slopes(b, x, grid_of(call.output), (slope, identity), exact)


@rules.on("ABS")
def _abs(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, factor = activation(b, call, 0), call.tensor(0).scale / call.output.scale
    exact = ir.Rescale.of(factor).apply(np.abs(all_values(x)))
    return _two_slopes(b, x, grid_of(call.output), (-factor, factor), exact)


def _logistic_q31(argument: Array) -> Array:
    upper = q31.reciprocal_of_one_plus(q31.exp_of_negative(-np.abs(argument), 27))
    return np.select([argument > 0, argument < 0], [upper, q31.ONE - upper], 2**30)


def _tanh_q31(argument: Array) -> Array:
    twice = q31.two_over_one_plus(q31.exp_of_negative(-np.abs(argument), 26))
    return np.asarray(np.sign(argument) * saturate((twice - 2**29) << 2, "int32"))


@rules.on("LOGISTIC", "TANH")
def _sigmoid(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, grid, tanh = activation(b, call, 0), grid_of(call.output), call.kind == "TANH"
    if x.dtype == "int16":
        multiplier, shift = _wide_sigmoid_scaling(x.scale, tanh)
        return b.emit(
            WideSigmoid, [x], x.shape, grid, multiplier=multiplier, shift=shift, tanh=tanh
        )
    fraction, shift = math.frexp(x.scale * 2**27)  # to Q4.27
    radius = math.floor(15 * 2.0 ** (27 - shift))
    to_argument = ir.Rescale(np.array([round(fraction * 2**31)]), np.clip([shift], -31, 31))

    def function(values: Array) -> Array:
        argument = to_argument.apply(np.where(np.abs(values) < radius, values, 0))
        if tanh:
            inside = shift_half_away(_tanh_q31(argument), 24)
        else:
            inside = shift_half_away(_logistic_q31(argument), 23) - 128
        return np.select([values <= -radius, values >= radius], [-128, 127], inside)

    return lookup(b, x, grid, function)


def _wide_sigmoid_scaling(scale: float, tanh: bool) -> tuple[int, int]:
    exponent = power_of_two(scale)
    if exponent == -12 or (tanh and exponent == -11):
        return 3 << (exponent + 12), 0
    multiplier, shift = scale * 4096 * 3, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    return int(multiplier), shift


@rules.on("HARD_SWISH")
def _hard_swish(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """TFLite's kernel works in 16 bits, on the input times 128."""
    x, grid = activation(b, call, 0, "int8"), grid_of(call.output)
    fine = x.scale / 128
    to_output, to_gate = (ir.Rescale.of(fine / to) for to in (grid.scale, 3 / 32768))
    require(to_output.shift[0] <= 0, "its output's scale is too fine")
    gate_shift = int(to_gate.shift[0])

    def function(values: Array) -> Array:
        scaled = shift_half_up(128 * values * reduced_multiplier(to_output), 15)
        gate = saturate(128 * values << max(gate_shift - 1, 0), "int16")
        gate = shift_half_up(gate * reduced_multiplier(to_gate), 15)
        gate = saturate(2 * gate, "int16") if gate_shift > 0 else shift_half_away(gate, -gate_shift)
        product = ((gate + 2**15) >> 1) * scaled
        truncated = np.sign(product) * (np.abs(product) >> 15)
        return shift_half_away(truncated, -to_output.shift) + grid.zero_point

    return lookup(b, x, grid, function)


@rules.on("RSQRT")
def _rsqrt(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """Values below zero, on which TFLite Micro stops with an error, count as zero."""
    x, grid = activation(b, call, 0, "int8"), grid_of(call.output)
    rescale = ir.Rescale.of(1 / (math.sqrt(x.scale) * grid.scale))

    def function(values: Array) -> Array:
        root, bits = q31.inverse_root(np.maximum(values, 1))
        in_q20 = q31.multiply(1 << (20 - bits), root)
        scaled = replace(rescale, shift=rescale.shift - 20).apply(in_q20)
        return np.where(values <= 0, 127, scaled + grid.zero_point)

    return lookup(b, x, grid, function)


def _gelu(x: Array, approximate: bool) -> Array:
    if approximate:
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)))


@rules.on("GELU", *(kind for kind in FLOAT_FUNCTIONS if kind not in rules))
def _tabulated(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """TFLite makes these tables in float32. Of them, TFLite Micro has only ELU on int8."""
    x, grid = activation(b, call, 0, "int8"), grid_of(call.output)
    functions = FLOAT_FUNCTIONS | {
        "ELU": lambda v: np.where(v < 0, _single(np.exp(v)) - 1, v),
        "GELU": lambda v: _gelu(v, call["approximate"]),
    }
    results = _single(functions[call.kind](_curve(b, x).astype(np.float64)))
    steps = round_half_away(fill_undefined(results) * (1 / np.float32(grid.scale)))
    return lookup(b, x, grid, lambda _: steps + grid.zero_point)
