"""ExecuTorch's `cortex_m` operators, with the checks of their C++ and the rounding of CMSIS-NN.

Each function here checks one call and returns its arithmetic on physical arrays.
"""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.model.memory_format import dequantize
from mcu_simulators.pte.arguments import BoundCall
from mcu_simulators.pte.cortex_m import windows
from mcu_simulators.pte.cortex_m.common import (
    Arguments,
    Compute,
    Read,
    finish,
    is_channels_last,
    require_int8,
    require_scratch,
)
from mcu_simulators.pte.memory import Memory
from mcu_simulators.pte.program import DTYPES, Slot, require

ELEMENTWISE = frozenset(
    ["quantized_add", "quantized_mul", "quantized_div", "quantized_activation"]
) | {"minimum", "maximum"}


def prepare(call: BoundCall, instruction_set: str) -> Callable[[Memory], None]:
    name = call.name.removesuffix("_nhwc")
    arguments = SimpleNamespace(
        **call.arguments, instruction_set=instruction_set, nhwc=name != call.name
    )
    compute = _OPERATORS[name](arguments)
    scratch = [slot for key, slot in call.arguments.items() if key.endswith("scratch")]

    def run(memory: Memory) -> None:
        def read(slot: Slot) -> Array:
            values = memory.read(slot)
            return values if values.dtype.kind == "f" else values.astype(np.int64)

        result = np.asarray(compute(read))
        for slot in scratch:
            memory.scramble(slot)
        memory.write(arguments.out, result.astype(arguments.out.dtype))

    return run


def _check_quantized(args: Arguments, real: Slot, stored: Slot) -> None:
    require(real.dtype == "float32", "the real values must be float32")
    require(stored.dtype in ("int8", "int16"), "the stored values must be int8 or int16")
    require(DTYPES.get(args.dtype) == stored.dtype, "`dtype` is not the tensor's")
    require(real.sizes == stored.sizes, "input and output differ in shape")
    limits = np.iinfo(stored.dtype)
    require(limits.min <= args.quant_min and args.quant_max <= limits.max, "the range is too wide")


def _quantize(args: Arguments) -> Compute:
    _check_quantized(args, args.input, args.out)
    inverse = np.float32(1) / np.float32(args.scale)

    def compute(read: Read) -> Array:
        with np.errstate(over="ignore"):
            steps = np.rint(read(args.input) * inverse).astype(np.float64)
        return np.asarray(np.clip(steps + args.zero_point, args.quant_min, args.quant_max))

    return compute


def _dequantize(args: Arguments) -> Compute:
    _check_quantized(args, args.out, args.input)
    require(args.quant_min <= args.zero_point <= args.quant_max, "the zero point is out of range")
    return lambda read: dequantize(read(args.input), args.scale, args.zero_point)


def _rescale(multiplier: int, shift: int) -> ir.Rescale:
    require(-(2**31) <= multiplier < 2**31, "a multiplier does not fit int32")
    require(-31 <= shift <= 31, "a shift is outside -31..31")
    return ir.Rescale(np.array([multiplier], np.int32), np.array([shift], np.int32))


def _operands(args: Arguments) -> Callable[[Read], tuple[Array, Array]]:
    """Centred rows. The kernels repeat one value for each channel, and broadcast no other way."""
    first, second = args.self, args.other
    require_int8(first, second, args.out)
    small, large = sorted((first, second), key=lambda slot: slot.nbytes)
    if first.sizes != second.sizes:
        by_channel = is_channels_last(first) and is_channels_last(second)
        require(
            by_channel and small.nbytes == small.sizes[1] == large.sizes[1],
            "the inputs must have one shape, or broadcast over channels-last channels",
        )
    require(args.out.sizes == large.sizes, "the output has the wrong shape")
    return lambda read: (
        read(first).reshape(-1, small.nbytes) - args.self_zero_point,
        read(second).reshape(-1, small.nbytes) - args.other_zero_point,
    )


def _add(args: Arguments) -> Compute:
    operands = _operands(args)
    first = _rescale(args.self_multiplier, args.self_shift)
    second = _rescale(args.other_multiplier, args.other_shift)
    rescale = _rescale(args.output_multiplier, args.output_shift)

    def compute(read: Read) -> Array:
        left, right = operands(read)
        total = first.apply(left << 20) + second.apply(right << 20)
        return finish(total, rescale, args.output_zero_point, args)

    return compute


def _mul(args: Arguments) -> Compute:
    operands = _operands(args)
    rescale = _rescale(args.output_multiplier, args.output_shift)
    return lambda read: finish(np.multiply(*operands(read)), rescale, args.output_zero_point, args)


def _div(args: Arguments) -> Compute:
    tensors = (args.self, args.other, args.out)
    require(args.out.dtype in ("int8", "int16"), "the tensors must be int8 or int16")
    require(len({(t.dtype, t.sizes) for t in tensors}) == 1, "the tensors differ in type or shape")
    limits = np.iinfo(args.out.dtype)

    def compute(read: Read) -> Array:
        above = (read(args.self) - args.self_zero_point).astype(np.float32)
        below = (read(args.other) - args.other_zero_point).astype(np.float32)
        quotient = np.divide(above, below, out=np.zeros_like(above), where=below != 0)
        scaled = (quotient * np.float32(args.output_scale)).astype(np.float64)
        rounded = np.sign(scaled) * np.floor(np.abs(scaled) + 0.5)
        return np.asarray(np.clip(rounded + args.output_zero_point, limits.min, limits.max))

    return compute


def _extreme(choose: np.ufunc) -> Callable[[Arguments], Compute]:
    def check(args: Arguments) -> Compute:
        first, second = args.self, args.other
        require_int8(first, second, args.out)
        pairs = list(zip(first.sizes[::-1], second.sizes[::-1], strict=False))
        require(all(a == b or 1 in (a, b) for a, b in pairs), "the inputs do not broadcast")
        shape = np.broadcast_shapes(first.sizes, second.sizes)
        require(shape == args.out.sizes and len(shape) <= 4, "the output has the wrong shape")
        # The kernel takes the bytes as they lie, whatever the dim order.
        return lambda read: choose(
            read(first).reshape(first.sizes), read(second).reshape(second.sizes)
        )

    return check


def _activation(args: Arguments) -> Compute:
    require_int8(args.input, args.lut, args.out)
    require(args.lut.nbytes == 256, "the table must have 256 entries")
    return lambda read: read(args.lut).ravel()[read(args.input) + 128]


def _linear(args: Arguments) -> Compute:
    require_int8(args.input, args.weights, args.out)
    helium = args.instruction_set == "MVE"
    require(args.kernel_sum or not helium, "Helium's kernel needs `kernel_sum`")
    # Helium reads only the kernel sums, which hold bias and input offset. Others read only those.
    start, offset = (args.kernel_sum, 0) if helium else (args.bias, args.input_offset)
    depth, channels = args.input.sizes[-1], args.out.sizes[-1]
    require(args.weights.nbytes == depth * channels, "the weights have the wrong size")
    fits = start is None or (start.dtype, start.nbytes) == ("int32", 4 * channels)
    require(fits, "bias and kernel sums must be int32, one for each channel")
    require(args.requantize_multipliers and args.requantize_shifts, "it has no multiplier")
    rescale = _rescale(args.requantize_multipliers[0], args.requantize_shifts[0])

    def compute(read: Read) -> Array:
        weights = read(args.weights).reshape(channels, depth) + args.filter_offset
        total = (read(args.input).reshape(-1, depth) + offset) @ weights.T
        total += read(start).ravel() if start else 0
        return finish(total, rescale, args.output_offset, args)

    return compute


def _batch_matmul(args: Arguments) -> Compute:
    left, right = args.lhs, args.rhs_transposed
    require_int8(left, right, args.out)
    require(len(left.sizes) == len(right.sizes) == 3, "the tensors must have 3 axes")
    require(left.sizes[::2] == right.sizes[::2], "the batch or inner sizes differ")
    require(args.out.sizes == (*left.sizes[:2], right.sizes[1]), "the output has the wrong shape")
    filter_nhwc = [right.sizes[2], 1, 1, right.sizes[1]]
    require_scratch(args.scratch, "fully_connected", args, filter_nhwc=filter_nhwc)
    rescale = _rescale(args.output_multiplier, args.output_shift)

    def compute(read: Read) -> Array:
        # Despite their names, the two inputs' zero points arrive negated.
        rows, columns = read(left) + args.lhs_zero_point, read(right) + args.rhs_zero_point
        return finish(rows @ columns.transpose(0, 2, 1), rescale, args.output_zero_point, args)

    return compute


def _softmax(args: Arguments) -> Compute:
    require_int8(args.input, args.out)
    rank = len(args.input.sizes)
    require(args.dim in (-1, rank - 1), "it works only on the last axis")
    require(args.output_zero_point == -128, "the output zero point must be -128")
    op = ir.Softmax(
        name="softmax",
        inputs=(),
        outputs=(),
        multiplier=args.input_multiplier,
        shift=args.input_shift,
        diff_min=args.diff_min,
    )
    return lambda read: op.compute(read(args.input).reshape(args.input.sizes))


def _transpose(args: Arguments) -> Compute:
    require_int8(args.input, args.out)
    sizes = args.input.sizes
    require(1 <= len(sizes) <= 4, "the input must have 1 to 4 axes")
    require(sorted(args.perm) == list(range(len(sizes))), "`perm` does not fit the input")
    require(args.out.sizes == tuple(sizes[i] for i in args.perm), "the output has the wrong shape")
    # CMSIS-NN takes these for a swap of the last two axes, even where they swap nothing.
    swaps = len(sizes) == 2 or (
        args.instruction_set == "MVE" and len(sizes) == 4 and args.perm[:2] == [0, 1]
    )
    return lambda read: (
        read(args.input).reshape(sizes).swapaxes(-1, -2)
        if swaps
        else read(args.input).reshape(sizes).transpose(args.perm)
    )


def _pad(args: Arguments) -> Compute:
    require_int8(args.input, args.out)
    sizes = args.input.sizes
    require(1 <= len(sizes) <= 4, "the input must have 1 to 4 axes")
    require(len(args.pre_pad) == len(args.post_pad) == 4, "it takes four pads on each side")
    require(min(args.pre_pad + args.post_pad) >= 0, "a pad is negative")
    if is_channels_last(args.input):
        sizes = (sizes[0], *sizes[2:], sizes[1])
    shape = (1,) * (4 - len(sizes)) + sizes
    widths = list(zip(args.pre_pad, args.post_pad, strict=True))
    return lambda read: np.pad(
        read(args.input).reshape(shape), widths, constant_values=args.pad_value
    )


_OPERATORS: dict[str, Callable[[Arguments], Compute]] = {
    "quantize_per_tensor": _quantize,
    "dequantize_per_tensor": _dequantize,
    "quantized_add": _add,
    "quantized_mul": _mul,
    "quantized_div": _div,
    "minimum": _extreme(np.minimum),
    "maximum": _extreme(np.maximum),
    "quantized_activation": _activation,
    "quantized_linear": _linear,
    "quantized_batch_matmul": _batch_matmul,
    "softmax": _softmax,
    "transpose": _transpose,
    "pad": _pad,
    "quantized_conv2d": windows.convolution,
    "quantized_depthwise_conv2d": windows.depthwise,
    "quantized_transpose_conv2d": windows.transposed,
    "quantized_avg_pool2d": windows.average_pool,
    "quantized_max_pool2d": windows.max_pool,
}
