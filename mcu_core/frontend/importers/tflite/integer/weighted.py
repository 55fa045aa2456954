"""Convolutions, fully connected layers and matrix products."""

import math
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_core.frontend.importers.tflite.call import Call, Rules, checked_shape, require
from mcu_core.frontend.importers.tflite.integer.builder import IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.integer.operands import activation, fused_clamp
from mcu_core.frontend.importers.tflite.model import FileTensor
from mcu_core.frontend.importers.tflite.movement.shapes import with_rank
from mcu_core.frontend.importers.tflite.windows import linear_shapes, window_over
from mcu_core.ir.ops import wide
from mcu_core.ir.ops.tflite_weighted import WrappingConv2d

rules = Rules()

_INT32 = 2  # as the option quantized_bias_type names it
_WIDE: dict[type[ir.Op], type[ir.Op]] = {
    ir.Conv2d: wide.WideConv2d,
    ir.DepthwiseConv2d: wide.WideDepthwiseConv2d,
    ir.TransposeConv2d: wide.WideTransposeConv2d,
    ir.Linear: wide.WideLinear,
}


def int8_weights(call: Call, index: int) -> Array:
    declared = call.tensor(index)
    require(declared.dtype == "int8", f"its weights are {declared.dtype}")
    require(not declared.zero_points.any(), "its weights have a zero point")
    return np.ascontiguousarray(call.constant(index))


def product_rescale(left: FileTensor, right: FileTensor, output_scale: float) -> ir.Rescale:
    return ir.Rescale.of(left.scale * right.scale / output_scale)


def _channel_rescale(call: Call, x: ir.Tensor, channels: int) -> ir.Rescale:
    scales = call.tensor(1).scales.astype(np.float64)
    if scales.size not in (1, channels) or not (scales >= 0).all():
        raise ValueError("its weights need one scale, or one for each output channel")
    return ir.Rescale.of(x.scale * scales / call.output.scale)


def _bias(call: Call, index: int, channels: int) -> Array:
    if not call.has(index):
        return np.zeros(channels, np.int64)
    bias = call.constant(index)
    require(bias.dtype.kind == "i", f"its bias is {bias.dtype}")
    return bias.astype(np.int64).reshape(channels)


def _has_wide_sums(call: Call, x: ir.Tensor) -> bool:
    """On int16, two of TFLite Micro's kernels sum in the type of the bias."""
    if x.dtype == "int8" or call.kind not in ("CONV_2D", "FULLY_CONNECTED"):
        return x.dtype == "int16"
    return call.tensor(2).dtype != "int32" if call.has(2) else call["quantized_bias_type"] != _INT32


def _layer(
    b: IntegerBuilder, call: Call, kind: type[ir.Op], x: ir.Tensor, shape: Shape, **fields: Any
) -> ir.Tensor:
    """`kind` is the int8 operator, for which the input's type and the sums may ask another."""
    grid, bits = grid_of(call.output), call.tensor(1).bits
    bias = _bias(call, 3 if kind is ir.TransposeConv2d else 2, shape[-1])
    fields = {"clamp": fused_clamp(call), **fields}
    fields["weights"] = np.ascontiguousarray(fields["weights"])
    if "rescale" not in fields:
        fields["rescale"] = _channel_rescale(call, x, shape[-1])
    if _has_wide_sums(call, x):
        return b.emit(_WIDE[kind], [x], shape, grid, bias=bias, weight_bits=bits, **fields)
    fields["bias"] = bias.astype(np.int32)
    require(np.array_equal(fields["bias"], bias), "its bias does not fit int32")
    try:
        return b.emit(kind, [x], shape, grid, weight_bits=bits, **fields)
    except ir.GraphError:
        # It is on int16, or its sums could overflow. Any other fault is raised again below.
        weights = fields["weights"]
    if kind is ir.Linear:
        rows = b.reshape(x, (1, 1, x.size // x.shape[-1], x.shape[-1]))
        fields |= {"weights": weights[:, None, None], "window": ir.Window((1, 1))}
        return b.reshape(
            b.emit(WrappingConv2d, [rows], (*rows.shape[:3], shape[-1]), grid, **fields), shape
        )
    if kind is ir.DepthwiseConv2d:
        fields |= {"weights": weights.transpose(2, 0, 1)[..., None].copy(), "groups": x.shape[-1]}
    return b.emit(WrappingConv2d, [x], shape, grid, transposed=kind is ir.TransposeConv2d, **fields)


@rules.on("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, weights = activation(b, call, 0), int8_weights(call, 1)
    if call.kind == "DEPTHWISE_CONV_2D":
        weights = weights.transpose(3, 1, 2, 0)
    outputs, height, width, depth = weights.shape
    window = window_over(call, x.shape, (height, width))
    shape = (x.shape[0], *window.output_size(*x.shape[1:3]), outputs)
    if depth == 1 and (x.shape[3] > 1 or outputs == 1):
        by_tap = weights[..., 0].transpose(1, 2, 0)
        return _layer(b, call, ir.DepthwiseConv2d, x, shape, weights=by_tap, window=window)
    groups = x.shape[3] // depth
    return _layer(b, call, ir.Conv2d, x, shape, weights=weights, window=window, groups=groups)


@rules.on("TRANSPOSE_CONV")
def _transpose_conv(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, weights = activation(b, call, 2), int8_weights(call, 1)
    shape = checked_shape((x.shape[0], *call.integers(0)[1:]))
    window = window_over(call, shape, weights.shape[1:3])
    checked_shape([*x.shape, *window.stride])
    return _layer(b, call, ir.TransposeConv2d, x, shape, weights=weights, window=window)


@rules.on("FULLY_CONNECTED")
def _fully_connected(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, declared = activation(b, call, 0), call.tensor(1)
    filters = call.values[1].shape
    rows, shape = linear_shapes(call, x.shape, filters)
    x = b.reshape(x, rows)
    if not call.is_constant(1):
        require(not _bias(call, 2, filters[0]).any(), "it has a bias, and weights that vary")
        require(
            x.dtype == "int8" or _has_wide_sums(call, x), "its weights vary, and its bias is int32"
        )
        left = b.reshape(x, (1, x.size // rows[-1], rows[-1]))
        return b.reshape(_product(b, call, left, with_rank(b, b.operand(call, 1), 3)), shape)
    if declared.scales.size > 1:
        fields: dict[str, Any] = {"weights": int8_weights(call, 1)}
    else:
        x, weights = _without_zero_point(b, call, x)
        rescale = product_rescale(call.tensor(0), declared, call.output.scale)
        fields = {"weights": weights, "rescale": rescale}
    return b.reshape(_layer(b, call, ir.Linear, x, (*rows[:-1], filters[0]), **fields), shape)


def _without_zero_point(b: IntegerBuilder, call: Call, x: ir.Tensor) -> tuple[ir.Tensor, Array]:
    """Centred weights may not fit int8. Then they are a sum of parts, and each reads the input."""
    if not grid_of(call.tensor(1)).zero_point:
        return x, int8_weights(call, 1)
    require((call.tensor(1).dtype, call.tensor(1).bits) == ("int8", 8), "its weights are not int8")
    rest, parts = call.constant(1).astype(np.int16) - call.tensor(1).zero_point, list[Array]()
    while rest.any() or not parts:
        parts.append(np.clip(rest, -128, 127).astype(np.int8))
        rest = rest - parts[-1]
    repeated = b.concat([x] * len(parts), len(x.shape) - 1) if len(parts) > 1 else x
    return repeated, np.concatenate(parts, axis=1)


def _product(b: IntegerBuilder, call: Call, left: ir.Tensor, right: ir.Tensor) -> ir.Tensor:
    """[B, M, K] and [B, N, K] to [B, M, N]."""
    grid = grid_of(call.output)
    shape = (max(left.shape[0], right.shape[0]), left.shape[1], right.shape[1])
    rescale = product_rescale(call.tensor(0), call.tensor(1), grid.scale)
    fields: dict[str, Any] = {"rescale": rescale, "clamp": fused_clamp(call)}
    narrow = left.dtype == "int8"
    is_layer = right.shape[0] == 1 and (right.dtype, right.zero_point) == ("int8", 0)
    if right.data is not None and is_layer:
        bias = np.zeros(shape[2], np.int32 if narrow else np.int64)
        kind = ir.Linear if narrow else wide.WideLinear
        return b.emit(kind, [left], shape, grid, weights=right.data[0], bias=bias, **fields)
    return b.emit(ir.Matmul if narrow else wide.WideMatmul, [left, right], shape, grid, **fields)


@rules.on("BATCH_MATMUL")
def _batch_matmul(b: IntegerBuilder, call: Call) -> ir.Tensor:
    sides = [activation(b, call, 0), b.operand(call, 1)]
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in sides))
    rank, stacks = len(batch) + 2, []
    for x, swapped in zip(sides, (call["adj_x"], not call["adj_y"]), strict=True):
        x = with_rank(b, x, rank)
        x = b.transpose(x, (*range(rank - 2), rank - 1, rank - 2)) if swapped else x
        x = b.broadcast(x, (*batch, *x.shape[-2:])) if math.prod(x.shape[:-2]) > 1 else x
        stacks.append(b.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:])))
    product = _product(b, call, *stacks)
    return b.reshape(product, (*batch, *product.shape[1:]))
