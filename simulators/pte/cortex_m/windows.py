"""The `cortex_m` convolutions and pools."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_simulators.pte.cortex_m.common import (
    Arguments,
    Compute,
    Read,
    clamp_of,
    is_channels_last,
    require_int8,
    require_scratch,
)
from mcu_simulators.pte.program import require


def _images(args: Arguments) -> tuple[Shape, Shape]:
    """The NHWC shapes of input and output."""
    require_int8(args.input, args.out)
    shapes = []
    for slot in (args.input, args.out):
        require(len(slot.sizes) == 4, "the tensors must have 4 axes")
        if args.nhwc:
            require(slot.contiguous, "the tensors must have the contiguous dim order")
        else:
            require(is_channels_last(slot), "the tensors must be channels-last")
        shapes.append(slot.sizes if args.nhwc else tuple(slot.sizes[i] for i in (0, 2, 3, 1)))
    require(shapes[0][0] == shapes[1][0], "input and output differ in batch size")
    return shapes[0], shapes[1]


def _window(args: Arguments, size: Sequence[int]) -> ir.Window:
    pairs = (size, args.stride, args.padding, getattr(args, "dilation", [1, 1]))
    require(all(len(pair) == 2 for pair in pairs), "a window parameter must have two entries")
    (height, width), (step_y, step_x), (top, left), (gap_y, gap_x) = pairs
    return ir.Window((height, width), (step_y, step_x), (top, top, left, left), (gap_y, gap_x))


def _require_size(found: Sequence[int], expected: Sequence[int]) -> None:
    require(
        tuple(found) == tuple(expected),
        f"the output's height and width are {list(found)}, but should be {list(expected)}",
    )


def _geometry(args: Arguments, image: Shape, filter_nhwc: Shape) -> dict[str, Any]:
    """The arguments that CMSIS-NN's size functions share."""
    return {
        "input_nhwc": image,
        "filter_nhwc": filter_nhwc,
        "padding_hw": args.padding,
        "stride_hw": args.stride,
        "dilation_hw": args.dilation,
    }


def _weighted(kind: type[ir.Weighted], args: Arguments, shape: Shape, **fields: Any) -> Compute:
    """`shape` is that of the weights as `kind` takes them."""
    image, result = _images(args)
    for slot in filter(None, (args.bias, args.requantize_multipliers, args.requantize_shifts)):
        require(
            (slot.dtype, slot.sizes) == ("int32", result[3:]),
            "bias, multipliers and shifts must be int32, one for each channel",
        )

    def compute(read: Read) -> Array:
        op = kind(
            name="convolution",
            inputs=(ir.Tensor("input", image, zero_point=-args.input_offset),),
            outputs=(ir.Tensor("output", result, zero_point=args.output_offset),),
            rescale=ir.Rescale(read(args.requantize_multipliers), read(args.requantize_shifts)),
            clamp=clamp_of(args),
            weights=read(args.weight).reshape(shape),
            bias=read(args.bias) if args.bias else np.zeros(result[3], np.int32),
            **fields,
        )
        return op.run([read(args.input).reshape(image)])[0]

    return compute


def _filter(args: Arguments) -> Shape:
    require_int8(args.weight)
    require(len(args.weight.sizes) == 4, "the weights must have 4 axes")
    return tuple(args.weight.sizes)


def _takes_row_kernel(image: Shape, window: ir.Window) -> bool:
    pointwise = window.size == window.dilation == (1, 1) and not any(window.padding)
    one_row = image[1] == window.size[0] == window.dilation[1] == 1
    return one_row and not pointwise and window.stride[1] * image[3] % 4 == 0


def convolution(args: Arguments) -> Compute:
    (image, result), shape = _images(args), _filter(args)
    window = _window(args, shape[1:3])
    _require_size(result[1:3], window.output_size(*image[1:3]))
    groups, rest = divmod(image[3], shape[3])
    require(not rest and result[3] == shape[0] and not shape[0] % groups, "the weights do not fit")
    if args.instruction_set == "MVE" and groups == 1 and _takes_row_kernel(image, window):
        covered = (result[2] - 1) * window.stride[1] + window.size[1]
        even = covered == image[2] + 2 * args.padding[1]
        require(even, "Helium's 1xN kernel fails unless the windows end where the padding does")
    geometry = _geometry(args, image, shape)
    require_scratch(args.scratch, "convolve_wrapper", args, output_nhwc=result, **geometry)
    return _weighted(ir.Conv2d, args, shape, window=window, groups=groups)


def depthwise(args: Arguments) -> Compute:
    (image, result), shape = _images(args), _filter(args)
    require(image[0] == 1, "the batch size must be 1")
    window = _window(args, shape[1:3])
    _require_size(result[1:3], window.output_size(*image[1:3]))
    channels = image[3] * args.depth_multiplier
    require(shape[0] == 1 and shape[3] == result[3] == channels, "the weights do not fit")
    geometry = _geometry(args, image, shape) | {"ch_mult": args.depth_multiplier}
    require_scratch(args.scratch, "depthwise_conv_wrapper", args, output_nhwc=result, **geometry)
    return _weighted(ir.DepthwiseConv2d, args, shape[1:], window=window)


def transposed(args: Arguments) -> Compute:
    (image, result), shape = _images(args), _filter(args)
    window = _window(args, shape[1:3])
    require(window.dilation == (1, 1), "CMSIS-NN ignores the dilation")
    require((shape[0], shape[3]) == (result[3], image[3]), "the weights do not fit")
    axes = zip(image[1:3], args.stride, args.padding, shape[1:3], args.output_padding, strict=True)
    _require_size(result[1:3], [(n - 1) * s - 2 * p + k + extra for n, s, p, k, extra in axes])
    geometry = _geometry(args, image, shape)
    require_scratch(args.scratch, "transpose_conv", args, output_nhwc=result, **geometry)
    require_scratch(args.output_scratch, "transpose_conv_reverse_conv", args, **geometry)
    return _weighted(ir.TransposeConv2d, args, shape, window=window)


def _pool(kind: type[ir.Pool], args: Arguments) -> Compute:
    image, result = _images(args)
    require(image[3] == result[3], "input and output differ in channels")
    window = _window(args, args.kernel_size)
    sizes, overhang = [], []
    for n, k, s, p in zip(image[1:3], window.size, window.stride, args.padding, strict=True):
        last, rest = divmod(n + 2 * p - k, s)
        if args.ceil_mode:
            last += rest > 0
            last -= last * s >= n + p
        sizes.append(last + 1)
        overhang += [p, max(last * s + k - n - p, 0)]
    _require_size(result[1:3], sizes)
    top, bottom, left, right = overhang
    covering = ir.Window(window.size, window.stride, (top, bottom, left, right))
    op = kind(name="pool", inputs=(), outputs=(), window=covering, clamp=clamp_of(args))
    return lambda read: np.asarray(op.compute(read(args.input).reshape(image)))


def average_pool(args: Arguments) -> Compute:
    image, result = _images(args)
    require_scratch(args.scratch, "avgpool", args, dim_dst_width=result[2], ch_src=image[3])
    return _pool(ir.AvgPool, args)


def max_pool(args: Arguments) -> Compute:
    require(not args.ceil_mode, "it has no ceil mode")
    require(args.dilation == [1, 1], "it has no dilation")
    require(args.input_zero_point == args.output_zero_point, "the zero points must match")
    return _pool(ir.MaxPool, args)
